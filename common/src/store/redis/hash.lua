-- The catalog and the reports: hashes whose values start with the time at which Redis took them.
local hash, field, value = KEYS[1], ARGV[1], ARGV[2]
local time = redis.call('TIME')
local now = string.format('%d%03d', time[1], math.floor(time[2] / 1000))

if not field then return { now, redis.call('HGETALL', hash) } end

-- Deleting first takes no memory, so a full Redis still hears from its nodes.
redis.call('HDEL', hash, field)
redis.call('HSET', hash, field, now .. ' ' .. value)
