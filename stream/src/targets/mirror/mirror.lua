-- Reads and writes a mirror and its marker, KEYS[1]. ARGV[2] is the route's slot in the marker.
-- ARGV[3] is the layout: with 'hash', KEYS[2] is the hash. With 'keys', the rows' keys follow the
-- marker in KEYS. ARGV[1] is the operation:
--
--   read   changes nothing.
--   claim  replaces the claim ARGV[4] with ARGV[5]. An empty claim stands for none. The slots to
--          remove follow.
--   write  needs the claim ARGV[4] and at least ARGV[5] earlier writes. For a hash, pairs of a field
--          and a value follow. For keys, their lifetime in milliseconds or 0 follows, and then a
--          value for each. An empty value deletes.
--
-- Returns a status, the number of writes so far, and the marker's fields with their values.
local operation, slot, is_hash = ARGV[1], ARGV[2], ARGV[3] == 'hash'
local marker, hash = KEYS[1], KEYS[2]

local function is_wrong_type(reply)
  return type(reply) == 'table' and string.find(reply.err, 'WRONGTYPE', 1, true)
end

if is_wrong_type(redis.pcall('HLEN', marker)) then return { 'foreign marker', 0, {} } end
if is_hash and is_wrong_type(redis.pcall('HLEN', hash)) then return { 'no hash', 0, {} } end

local writes = tonumber(redis.call('HGET', marker, 'writes' .. slot) or 0)
-- If the hash was deleted or evicted, all the writes are gone with it.
local is_lost = is_hash and redis.call('HGET', marker, 'filled') == '1' and redis.call('HLEN', hash) == 0
if is_lost then writes = 0 end

if operation == 'read' then return { 'done', writes, redis.call('HGETALL', marker) } end
if (redis.call('HGET', marker, 'claim' .. slot) or '') ~= ARGV[4] then return { 'refused', writes, {} } end
if operation == 'claim' then
  redis.call('HSET', marker, 'claim' .. slot, ARGV[5])
  for index = 6, #ARGV do
    redis.call('HDEL', marker, 'claim' .. ARGV[index], 'writes' .. ARGV[index])
  end
  return { 'done', writes, {} }
end

if writes < tonumber(ARGV[5]) then return { 'refused', writes, {} } end
if is_lost then
  -- This write hides the loss, so the routes in the other slots must find it in their counts.
  for _, field in ipairs(redis.call('HKEYS', marker)) do
    if string.sub(field, 1, #'writes') == 'writes' then redis.call('HSET', marker, field, 0) end
  end
end
if is_hash then
  for index = 6, #ARGV, 2 do
    if ARGV[index + 1] == '' then
      redis.call('HDEL', hash, ARGV[index])
    else
      redis.call('HSET', hash, ARGV[index], ARGV[index + 1])
    end
  end
  redis.call('HSET', marker, 'filled', redis.call('EXISTS', hash))
else
  for index = 2, #KEYS do
    local value = ARGV[index + 5]
    if value == '' then
      redis.call('UNLINK', KEYS[index])
    elseif ARGV[6] == '0' then
      redis.call('SET', KEYS[index], value)
    else
      redis.call('SET', KEYS[index], value, 'PX', ARGV[6])
    end
  end
end
redis.call('HSET', marker, 'writes' .. slot, writes + 1)
return { 'done', writes + 1, {} }
