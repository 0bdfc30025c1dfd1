#!/usr/bin/env bash
# Tests the alerts, and that Weir exports every metric that they and the dashboard query.
# WEIR names the binary.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=tests/servers.sh
source tests/servers.sh
debian promtool prometheus
debian redis-server redis-server
debian curl curl
debian jq jq

weir=${WEIR:-target/debug/weir}
monitoring=deploy/monitoring
tmp=$(mktemp -d)
trap 'jobs -p | xargs -r kill 2>/dev/null || true; wait; rm -rf "$tmp"' EXIT

# wait_for TEXT LOG
wait_for() {
  local deadline=$((SECONDS + 60))
  until grep -qsi "$1" "$2"; do
    ((SECONDS < deadline)) || fail "no \"$1\" in this log: $(cat "$2")"
    sleep 0.05
  done
}

promtool check config $monitoring/prometheus.yml
promtool test rules $monitoring/alerts.test.yaml
alerts=$(grep -oP 'alert: \K\w+' $monitoring/alerts.yaml)
for alert in $alerts; do
  grep -q "alertname=\"$alert\"" $monitoring/alerts.test.yaml || fail "no test fires $alert"
done

# promtool parses only rules, so the dashboard's queries pose as some.
jq '[.. | .expr? // empty | sub("\\$__rate_interval"; "1m"; "g")]
  | {groups: [{name: "dashboard", rules: [to_entries[] | {record: "query_\(.key)", expr: .value}]}]}' \
  $monitoring/dashboard.json >"$tmp/dashboard.yaml"
promtool check rules "$tmp/dashboard.yaml"

# Some metrics exist only with Redis.
redis-server --port 0 --unixsocket "$tmp/redis.sock" --dir "$tmp" --save '' >"$tmp/redis.log" &
wait_for 'ready to accept' "$tmp/redis.log"
"$weir" --rules config --redis "redis+unix://$tmp/redis.sock" --drain-delay 0s \
  --grpc 127.0.0.1:0 --http 127.0.0.1:0 --admin 127.0.0.1:0 2>"$tmp/weir.log" &
wait_for 'serving.* http=.*:[0-9]' "$tmp/weir.log"
http=$(grep -oP 'serving.* http=\K\S+' "$tmp/weir.log")
curl -fsS -o /dev/null "$http/json" -d '{"domain": "api", "descriptors": [{"entries": [{"key": "user", "value": "ada"}]}]}'
curl -fsS -o "$tmp/metrics" "$http/metrics"
promtool check metrics <"$tmp/metrics"

queriers=("$monitoring/alerts.yaml" "$monitoring/dashboard.json")
metrics=$(grep -ohP '\b(weir|process)_\w+' "${queriers[@]}" | sort -u)
for metric in $metrics; do
  # A histogram is also spoken of by its bare name, which only its TYPE line has.
  grep -qE "^(# TYPE )?${metric}[ {]" "$tmp/metrics" || fail "Weir does not export $metric"
done
outcomes=$(grep -ohP 'outcome=~?\\?"\K[^"\\]+' "${queriers[@]}" | tr '|' '\n' | sort -u)
for outcome in $outcomes; do
  grep -q "outcome=\"$outcome\"" "$tmp/metrics" || fail "Weir has no outcome $outcome"
done
echo "Weir exports all $(wc -l <<<"$metrics") metrics that the alerts and the dashboard query."
