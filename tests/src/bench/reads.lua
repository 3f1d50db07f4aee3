-- wrk requests for random keys. Arguments: single, routed, paced or batch;
-- the records; the keys in a batch.
-- luacheck: globals init request delay done
local requests, position = {}, 0

function init(args)
  local mode, records, batch = args[1], tonumber(args[2]), tonumber(args[3])
  local function key() return string.format('sku-%08d', math.random(0, records - 1)) end
  -- Made ahead, or the client would be slower than the server.
  for index = 1, mode == 'batch' and records / batch or records / 2 do
    if mode == 'batch' then
      local keys = {}
      for count = 1, batch do keys[count] = key() end
      local body = '{"keys":["' .. table.concat(keys, '","') .. '"]}'
      requests[index] = 'POST /v1/datasets/data/lookup HTTP/1.1\r\nHost: a\r\nContent-Length: '
        .. #body .. '\r\n\r\n' .. body
    else
      local query = mode == 'routed' and '?min_version=1' or ''
      requests[index] = 'GET /v1/datasets/data/records/' .. key() .. query .. ' HTTP/1.1\r\nHost: a\r\n\r\n'
    end
  end
  if mode == 'paced' then delay = function() return 1 end end
end

function request()
  position = position % #requests + 1
  return requests[position]
end

function done(summary, latency)
  local errors = 0
  for _, count in pairs(summary.errors) do errors = errors + count end
  print(string.format('[%f, %d, %d]', summary.requests * 1e6 / summary.duration, latency:percentile(99), errors))
end
