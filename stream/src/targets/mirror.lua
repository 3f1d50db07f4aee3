-- Writes a batch to a mirror. ARGV has pairs of a field and a value. An empty value deletes.
-- Returns the number of writes so far, or 0 if the hash was lost since the last write.
local hash, marker = KEYS[1], KEYS[2]
local was_lost = redis.call('HGET', marker, 'filled') == '1' and redis.call('HLEN', hash) == 0

for index = 1, #ARGV, 2 do
  if ARGV[index + 1] == '' then
    redis.call('HDEL', hash, ARGV[index])
  else
    redis.call('HSET', hash, ARGV[index], ARGV[index + 1])
  end
end
redis.call('HSET', marker, 'filled', redis.call('EXISTS', hash))
if was_lost then
  redis.call('HSET', marker, 'writes', -1)
end
return redis.call('HINCRBY', marker, 'writes', 1)
