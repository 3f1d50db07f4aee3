-- Manages a dataset's lease, and makes every write that needs the lease. Returns 'done', 'refused'
-- if the lease or the head is not as expected, or 'incomplete' if segments are missing.
--
-- Redis does not roll a script back, so each operation makes all its checks before it writes.
-- Versions are passed to Redis as strings, because Lua prints a number with only 14 digits.
local lease_key, versions_key, snapshots_key, deltas_key, held_key = unpack(KEYS)
local operation, token = unpack(ARGV, 1, 2)
local holder = redis.call('GET', lease_key)

-- 'seize' acquires the lease by force.
if operation == 'acquire' or operation == 'seize' then
  local ttl = ARGV[3]
  if operation == 'acquire' and holder and holder ~= token then
    -- A restored dump or a clock jump can leave a lease that expires too late, or never. Such a
    -- lease is shortened to the normal TTL.
    local remaining = redis.call('PTTL', lease_key)
    if remaining < 0 or remaining > tonumber(ttl) then redis.call('PEXPIRE', lease_key, ttl) end
    return 'refused'
  end
  -- A full Redis lets a script continue if its first write needs no memory. Deleting first
  -- therefore lets a publisher get the lease even then, so that it can trim old versions.
  redis.call('DEL', lease_key)
  redis.call('SET', lease_key, token, 'PX', ttl)
  return 'done'
end

if holder ~= token then return 'refused' end

if operation == 'renew' then
  local ttl = ARGV[3]
  redis.call('PEXPIRE', lease_key, ttl)
elseif operation == 'release' then
  redis.call('DEL', lease_key)
elseif operation == 'put' then
  local kind, version, segment = unpack(ARGV, 3)
  local key = kind == 'snapshot' and snapshots_key or deltas_key
  redis.call('ZADD', key, version, segment)
elseif operation == 'put-held' then
  local index, segment = unpack(ARGV, 3)
  redis.call('HSET', held_key, index, segment)
elseif operation == 'drop-held' then
  redis.call('DEL', held_key)
elseif operation == 'commit' then
  local parent, version, manifest, snapshot_count, delta_count = unpack(ARGV, 3)
  local head_score = redis.call('ZRANGE', versions_key, -1, -1, 'WITHSCORES')[2]
  local head = tonumber(head_score or -1)
  -- The head is already this version if the call is repeated, or if it adds a snapshot.
  if head ~= tonumber(parent) and head ~= tonumber(version) then return 'refused' end
  if redis.call('ZCOUNT', snapshots_key, version, version) ~= tonumber(snapshot_count)
    or redis.call('ZCOUNT', deltas_key, version, version) ~= tonumber(delta_count) then
    return 'incomplete'
  end
  redis.call('ZREMRANGEBYSCORE', versions_key, version, version)
  redis.call('ZADD', versions_key, version, manifest)
elseif operation == 'trim' then
  local oldest, newest_snapshot, newest_delta = unpack(ARGV, 3)
  for _, key in ipairs({ versions_key, snapshots_key, deltas_key }) do
    redis.call('ZREMRANGEBYSCORE', key, '-inf', '(' .. oldest)
  end
  redis.call('ZREMRANGEBYSCORE', snapshots_key, '(' .. newest_snapshot, '+inf')
  redis.call('ZREMRANGEBYSCORE', deltas_key, '(' .. newest_delta, '+inf')
end
return 'done'
