-- A mirror, the marker that says which version it holds, and the draft of its next content.
local mirror, marker, draft = KEYS[1], KEYS[2], KEYS[3]
local operation, kind, count, version, records = unpack(ARGV, 1, 5)

if operation == 'add' then
  redis.call(kind == 'hash' and 'HSET' or 'ZADD', draft, unpack(ARGV, 6))
  -- The draft of a publisher that dies goes away by itself.
  redis.call('EXPIRE', draft, 60)
  return 1
end

local function is_whole(key)
  local found = redis.call('TYPE', key).ok
  if records == '0' then return found == 'none' end
  return found == kind and redis.call(count, key) == tonumber(records)
end

-- A publisher that was held up must not put older records back.
local marked = tonumber(redis.call('GET', marker) or 0)
local is_current = marked > tonumber(version) or marked == tonumber(version) and is_whole(mirror)
if operation == 'is-current' then return is_current and 1 or 0 end

if is_current or not is_whole(draft) then
  redis.call('UNLINK', draft)
  return is_current and 1 or 0
end
-- RENAME would free the old records on Redis's one thread.
redis.call('UNLINK', mirror)
if records ~= '0' then
  redis.call('RENAME', draft, mirror)
  redis.call('PERSIST', mirror)
end
redis.call('SET', marker, version)
return 1
