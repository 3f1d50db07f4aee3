-- Builds a mirror in a draft key, and then replaces the mirror with the draft. The marker key has
-- the version that the mirror contains. The operations are:
--
--   is-current  returns 1 if the mirror needs no update.
--   add         adds the records from ARGV[6] on to the draft.
--   swap        replaces the mirror with the draft. Returns 0 if the draft has lost records.
local mirror_key, marker_key, draft_key = unpack(KEYS)
local operation, key_type, count_command, version, record_count = unpack(ARGV, 1, 5)

local DRAFT_TTL_SECONDS = 60

if operation == 'add' then
  local add_command = key_type == 'hash' and 'HSET' or 'ZADD'
  redis.call(add_command, draft_key, unpack(ARGV, 6))
  -- The draft expires, so that a publisher that dies leaves nothing behind.
  redis.call('EXPIRE', draft_key, DRAFT_TTL_SECONDS)
  return 1
end

local function has_all_records(key)
  local actual_type = redis.call('TYPE', key).ok
  if record_count == '0' then return actual_type == 'none' end
  return actual_type == key_type and redis.call(count_command, key) == tonumber(record_count)
end

-- A later version counts as current too, so that a delayed publisher cannot restore older records.
local mirrored_version = tonumber(redis.call('GET', marker_key) or 0)
local is_current = mirrored_version > tonumber(version)
  or (mirrored_version == tonumber(version) and has_all_records(mirror_key))
if operation == 'is-current' then return is_current and 1 or 0 end

-- The remaining operation is 'swap'.
if is_current or not has_all_records(draft_key) then
  redis.call('UNLINK', draft_key)
  return is_current and 1 or 0
end
-- UNLINK frees the old records in the background. RENAME alone would block Redis to free them.
redis.call('UNLINK', mirror_key)
if record_count ~= '0' then
  redis.call('RENAME', draft_key, mirror_key)
  redis.call('PERSIST', mirror_key)
end
redis.call('SET', marker_key, version)
return 1
