-- Builds a mirror in a draft, KEYS[3], and then replaces the mirror, KEYS[1], with the draft. The
-- marker, KEYS[2], has the version that the mirror contains. The operations are:
--
--   is-current  returns 1 if the mirror needs no update.
--   add         adds the records from ARGV[5] on to the draft.
--   swap        replaces the mirror with the draft. Returns 0 if the draft has lost records.
local operation, key_type, version, record_count = unpack(ARGV, 1, 4)

local DRAFT_TTL_SECONDS = 60

if operation == 'add' then
  if key_type == 'hash' then
    redis.call('HSET', KEYS[3], unpack(ARGV, 5))
  else
    redis.call('ZADD', KEYS[3], unpack(ARGV, 5))
  end
  -- The draft expires, so that a publisher that dies leaves nothing behind.
  redis.call('EXPIRE', KEYS[3], DRAFT_TTL_SECONDS)
  return 1
end

-- Some proxies for a Cluster accept only calls that spell out their command and their KEYS[n], so
-- the two keys cannot share one function.
local function count_mirror()
  local actual_type = redis.call('TYPE', KEYS[1]).ok
  if actual_type == 'none' then return 0 end
  if actual_type ~= key_type then return nil end
  return key_type == 'hash' and redis.call('HLEN', KEYS[1]) or redis.call('ZCARD', KEYS[1])
end

local function count_draft()
  return key_type == 'hash' and redis.call('HLEN', KEYS[3]) or redis.call('ZCARD', KEYS[3])
end

if redis.call('TYPE', KEYS[2]).ok == 'hash' then
  return redis.error_reply('ERR the key ' .. KEYS[2] .. ' shows that a route writes this ' ..
    'mirror: to hand it over, stop that route and run DEL ' .. KEYS[2])
end

-- A later version counts as current too, so that a delayed publisher cannot restore older records.
local mirrored_version = tonumber(redis.call('GET', KEYS[2]) or 0)
local is_current = mirrored_version > tonumber(version)
  or (mirrored_version == tonumber(version) and count_mirror() == tonumber(record_count))
if operation == 'is-current' then return is_current and 1 or 0 end

-- The remaining operation is 'swap'.
if is_current or count_draft() ~= tonumber(record_count) then
  redis.call('UNLINK', KEYS[3])
  return is_current and 1 or 0
end
-- UNLINK frees the old records in the background. RENAME alone would block Redis to free them.
redis.call('UNLINK', KEYS[1])
if record_count ~= '0' then
  redis.call('RENAME', KEYS[3], KEYS[1])
  redis.call('PERSIST', KEYS[1])
end
redis.call('SET', KEYS[2], version)
return 1
