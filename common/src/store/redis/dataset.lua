-- Every write to a dataset. Redis does not roll a script back, so each checks first and writes
-- last. Versions stay strings, because Lua prints a number with only 14 digits.
local lease, versions, snapshots, deltas, held = unpack(KEYS)
local operation, token = ARGV[1], ARGV[2]
local holder = redis.call('GET', lease)

if operation == 'acquire' or operation == 'seize' then
  local time = ARGV[3]
  if operation == 'acquire' and holder and holder ~= token then
    -- A restored dump or a clock jump can leave a lease that would outlast any holder.
    local left = redis.call('PTTL', lease)
    if left < 0 or left > tonumber(time) then redis.call('PEXPIRE', lease, time) end
    return 'refused'
  end
  -- A full Redis lets a script go on if its first write takes no memory. The holder can then trim.
  redis.call('DEL', lease)
  redis.call('SET', lease, token, 'PX', time)
  return 'done'
end

if holder ~= token then return 'refused' end

if operation == 'renew' then
  redis.call('PEXPIRE', lease, ARGV[3])
elseif operation == 'release' then
  redis.call('DEL', lease)
elseif operation == 'put' then
  local kind, version, segment = ARGV[3], ARGV[4], ARGV[5]
  redis.call('ZADD', kind == 'snapshot' and snapshots or deltas, version, segment)
elseif operation == 'put-held' then
  redis.call('HSET', held, ARGV[3], ARGV[4])
elseif operation == 'drop-held' then
  redis.call('DEL', held)
elseif operation == 'commit' then
  local parent, version, manifest = ARGV[3], ARGV[4], ARGV[5]
  local head = tonumber(redis.call('ZRANGE', versions, -1, -1, 'WITHSCORES')[2] or -1)
  if head ~= tonumber(parent) and head ~= tonumber(version) then return 'refused' end
  if redis.call('ZCOUNT', snapshots, version, version) ~= tonumber(ARGV[6])
    or redis.call('ZCOUNT', deltas, version, version) ~= tonumber(ARGV[7]) then
    return 'incomplete'
  end
  redis.call('ZREMRANGEBYSCORE', versions, version, version)
  redis.call('ZADD', versions, version, manifest)
elseif operation == 'trim' then
  local oldest, newest_snapshot, newest_delta = ARGV[3], ARGV[4], ARGV[5]
  for _, key in ipairs({ versions, snapshots, deltas }) do
    redis.call('ZREMRANGEBYSCORE', key, '-inf', '(' .. oldest)
  end
  redis.call('ZREMRANGEBYSCORE', snapshots, '(' .. newest_snapshot, '+inf')
  redis.call('ZREMRANGEBYSCORE', deltas, '(' .. newest_delta, '+inf')
end
return 'done'
