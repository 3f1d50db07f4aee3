-- Writes to a mirror: ARGV holds fields and values, and an empty value deletes.
-- Returns how many writes it has had, or 0 if the hash has vanished since the last.
local hash, marker = KEYS[1], KEYS[2]
local has_vanished = redis.call('HGET', marker, 'filled') == '1' and redis.call('HLEN', hash) == 0

for index = 1, #ARGV, 2 do
  if ARGV[index + 1] == '' then
    redis.call('HDEL', hash, ARGV[index])
  else
    redis.call('HSET', hash, ARGV[index], ARGV[index + 1])
  end
end
redis.call('HSET', marker, 'filled', redis.call('EXISTS', hash))
if has_vanished then redis.call('HSET', marker, 'writes', -1) end
return redis.call('HINCRBY', marker, 'writes', 1)
