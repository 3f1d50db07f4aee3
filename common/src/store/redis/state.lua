-- Updates entries of one state table. Returns 1, or 0 if the caller has lost the lease.
--
-- ARGV is the lease's token, and then a name and a value for each entry. An empty token skips the
-- check of the lease. An empty value removes the entry.
--
-- KEYS[1] is the lease, and KEYS[2] is the table.
local token = ARGV[1]

if token ~= '' and redis.call('GET', KEYS[1]) ~= token then return 0 end

for index = 2, #ARGV, 2 do
  local name = ARGV[index]
  local value = ARGV[index + 1]
  -- A full Redis lets a script continue if its first write needs no memory. Deleting first
  -- therefore lets a stream save its checkpoint even then.
  redis.call('HDEL', KEYS[2], name)
  if value ~= '' then redis.call('HSET', KEYS[2], name, value) end
end
return 1
