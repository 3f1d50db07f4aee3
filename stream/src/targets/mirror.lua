-- Reads and writes a mirror, KEYS[1], and its marker, KEYS[2]. ARGV[1] is the operation:
--
--   read   changes nothing.
--   claim  replaces the claim ARGV[2] with ARGV[3]. An empty claim stands for none.
--   write  needs the claim ARGV[2] and at least ARGV[3] earlier writes. Pairs of a field and a
--          value follow. An empty value deletes.
--
-- Returns a status, the claim and the number of writes so far.
local operation, expected_claim = ARGV[1], ARGV[2]

local function is_wrong_type(reply)
  return type(reply) == 'table' and string.find(reply.err, 'WRONGTYPE', 1, true)
end

if is_wrong_type(redis.pcall('HGET', KEYS[2], 'claim')) then return { 'foreign marker', '', 0 } end
if is_wrong_type(redis.pcall('HLEN', KEYS[1])) then return { 'no hash', '', 0 } end

local claim = redis.call('HGET', KEYS[2], 'claim') or ''
local writes = tonumber(redis.call('HGET', KEYS[2], 'writes') or 0)
if redis.call('HGET', KEYS[2], 'filled') == '1' and redis.call('HLEN', KEYS[1]) == 0 then
  -- The hash was deleted or evicted, and all the writes are gone with it.
  writes = 0
end

if operation == 'read' then return { 'done', claim, writes } end
if claim ~= expected_claim then return { 'refused', claim, writes } end
if operation == 'claim' then
  redis.call('HSET', KEYS[2], 'claim', ARGV[3])
  return { 'done', ARGV[3], writes }
end

if writes < tonumber(ARGV[3]) then return { 'refused', claim, writes } end
for index = 4, #ARGV, 2 do
  if ARGV[index + 1] == '' then
    redis.call('HDEL', KEYS[1], ARGV[index])
  else
    redis.call('HSET', KEYS[1], ARGV[index], ARGV[index + 1])
  end
end
redis.call('HSET', KEYS[2], 'filled', redis.call('EXISTS', KEYS[1]), 'writes', writes + 1)
return { 'done', claim, writes + 1 }
