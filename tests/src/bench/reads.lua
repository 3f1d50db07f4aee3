-- A wrk script that requests random keys.
--
-- Its arguments are the mode, the number of records, and the number of keys in a batch.
-- The modes are single, routed, paced and batch. `RequestMode` in reads.rs describes them.
-- luacheck: globals init request delay done
local PACED_DELAY_MS = 1

local requests = {}
local position = 0

local function random_key(records)
  return string.format('sku-%08d', math.random(0, records - 1))
end

local function record_request(records, query)
  local path = '/v1/datasets/data/records/' .. random_key(records) .. query
  return 'GET ' .. path .. ' HTTP/1.1\r\nHost: a\r\n\r\n'
end

local function batch_request(records, batch_size)
  local keys = {}
  for index = 1, batch_size do
    keys[index] = random_key(records)
  end
  local body = '{"keys":["' .. table.concat(keys, '","') .. '"]}'
  return 'POST /v1/datasets/data/lookup HTTP/1.1\r\nHost: a\r\nContent-Length: '
    .. #body .. '\r\n\r\n' .. body
end

-- Builds all requests in advance. Otherwise the client would be slower than the server.
function init(args)
  local mode = args[1]
  local records = tonumber(args[2])
  local batch_size = tonumber(args[3])
  if mode == 'batch' then
    for index = 1, records / batch_size do
      requests[index] = batch_request(records, batch_size)
    end
  else
    local query = mode == 'routed' and '?min_version=1' or ''
    for index = 1, records / 2 do
      requests[index] = record_request(records, query)
    end
  end
  if mode == 'paced' then
    delay = function() return PACED_DELAY_MS end
  end
end

function request()
  position = position % #requests + 1
  return requests[position]
end

-- Prints a JSON array of the requests a second, the p99 in microseconds, and the number of errors.
function done(summary, latency)
  local errors = 0
  for _, count in pairs(summary.errors) do
    errors = errors + count
  end
  local rate = summary.requests * 1e6 / summary.duration
  print(string.format('[%f, %d, %d]', rate, latency:percentile(99), errors))
end
