-- For wrk. Sends its first argument, and counts the answers that are a 200 and hold its second.
local threads = {}

function setup(thread)
  table.insert(threads, thread)
end

function init(arguments)
  wrk.method, wrk.body, wrk.headers["Content-Type"] = "POST", arguments[1], "application/json"
  expected, echoed = arguments[2], 0
  -- Each request has a trace header of its own, as it would behind a gateway.
  wrk.headers["Traceparent"] = "00-MARK-00f067aa0ba902b7-01"
  before, after = wrk.format():match("(.*)MARK(.*)")
  sent = 0
end

function request()
  sent = sent + 1
  return before .. string.format("%032x", sent) .. after
end

function response(status, headers, body)
  if status == 200 and body:find(expected, 1, true) then
    echoed = echoed + 1
  end
end

function done(summary)
  local total, errors = 0, summary.errors
  for _, thread in ipairs(threads) do
    total = total + thread:get("echoed")
  end
  local failed = summary.requests - total + errors.connect + errors.read + errors.write + errors.timeout
  print(string.format("%d %d %d", total, failed, summary.duration))
end
