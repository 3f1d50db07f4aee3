-- Reads or writes the catalog or the nodes' reports, whichever KEYS[1] is. Each value starts with
-- the time of its write, in milliseconds by the clock of Redis.
--
-- With a field and a value, it writes them. Without, it returns the time and the whole hash.
local field, value = unpack(ARGV)

local seconds, microseconds = unpack(redis.call('TIME'))
local now = string.format('%d%03d', seconds, math.floor(microseconds / 1000))

if not field then return { now, redis.call('HGETALL', KEYS[1]) } end

-- A full Redis lets a script continue if its first write needs no memory. Deleting first
-- therefore lets nodes report even then.
redis.call('HDEL', KEYS[1], field)
redis.call('HSET', KEYS[1], field, now .. ' ' .. value)
