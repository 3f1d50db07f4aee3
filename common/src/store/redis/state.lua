-- Edits one part of a ledger. An empty token needs no lease, and an empty value removes the entry.
local lease, part, token = KEYS[1], KEYS[2], ARGV[1]
if token ~= '' and redis.call('GET', lease) ~= token then return 0 end

for index = 2, #ARGV, 2 do
  -- Deleting first takes no memory, so a full Redis still takes a checkpoint.
  redis.call('HDEL', part, ARGV[index])
  if ARGV[index + 1] ~= '' then redis.call('HSET', part, ARGV[index], ARGV[index + 1]) end
end
return 1
