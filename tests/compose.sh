#!/usr/bin/env bash
# Builds the image, runs docker-compose.yml, and checks what a visitor would see. It runs a copy,
# on free ports, so config/ and a stack that you have up are left alone.
# Needs Docker with Compose, curl and jq. `--without-grafana` leaves Grafana out, and says so.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=tests/servers.sh
source tests/servers.sh

case $* in
  '') monitors=(prometheus grafana) ;;
  --without-grafana) monitors=(prometheus) ;;
  *) echo "usage: $0 [--without-grafana]" >&2 && exit 2 ;;
esac

copy=$(mktemp -d)
tar -c --exclude=./target --exclude=./.git . | tar -x -C "$copy"
cd "$copy"
export COMPOSE_PROJECT_NAME=weir-test-$$ ENVOY_PORT=0 PROMETHEUS_PORT=0 GRAFANA_PORT=0

compose() { docker compose --progress quiet --profile monitoring "$@"; }

clean_up() {
  (($? == 0)) || compose logs --tail 10 envoy weir >&2 || true
  jobs -p | xargs -r kill 2>/dev/null || true
  compose down --volumes --timeout 0 || true
  # Only the tag, so that the next build finds its layers.
  docker image rm --no-prune "$COMPOSE_PROJECT_NAME-weir" >/dev/null || true
  rm -rf "$copy"
}
trap clean_up EXIT

# expect TEXT COMMAND...
expect() {
  local got
  got=$("${@:2}")
  [[ $got == "$1" ]] || fail "${*:2} gave \"$got\", not \"$1\""
}

# eventually TEXT COMMAND...
eventually() {
  local deadline=$((SECONDS + 60)) got
  until got=$("${@:2}" 2>&1) && [[ $got == "$1" ]]; do
    ((SECONDS < deadline)) || fail "${*:2} still gives \"$got\", not \"$1\""
    sleep 0.2
  done
}

# ask USER PATH: the status and what is left of the limit, as in 200/4. Envoy lets a request pass
# when Weir does not answer, and that shows as a bare 200/.
ask() {
  curl -sS -m 5 -o /dev/null -w '%{http_code}/%header{x-ratelimit-remaining}\n' -H "x-user-id: $1" "$envoy$2"
}

# logins USER COUNT: on one connection, so that one Envoy worker takes the replicas in turn.
logins() {
  ask "$1" "/login?[1-$2]" | xargs
}

# query PROMQL: the first value, if there is one.
query() {
  curl -fsS "$prometheus/api/v1/query" --data-urlencode "query=$1" | jq -r '.data.result[0].value[1] // empty'
}

# edit SCRIPT: replaces the rule file as an editor does, and waits for both replicas to load it.
edit() {
  sed "$1" config/api.yaml >edited
  mv edited config/api.yaml
  eventually 2 query "count(weir_reloads_total == $((++edits)))"
}
edits=0

echo "The stack starts"
compose up --build --wait envoy "${monitors[@]}"
envoy=$(compose port envoy 10000)
prometheus=$(compose port prometheus 9090)
replicas=$(compose ps --quiet weir)
eventually 'Hello from the app' curl -fsS "$envoy"
eventually 2 query 'count(weir_replicas == 2)'

echo "The image is small, and only loopback is published"
size=$(docker image inspect --format '{{.Size}}' "$COMPOSE_PROJECT_NAME-weir")
((size < 50000000)) || fail "the image has $size bytes"
for replica in $replicas; do
  expect '65534:65534 true [ALL]' \
    docker inspect --format '{{.Config.User}} {{.HostConfig.ReadonlyRootfs}} {{.HostConfig.CapDrop}}' "$replica"
done
published() { compose ps --format json | jq -rs '[.[].Publishers[]? | select(.PublishedPort > 0).URL] | unique[]'; }
expect 127.0.0.1 published

echo "The sixth /login gets 429, across both replicas"
expect '200/4 200/3 200/2 200/1 200/0 429/0' logins ada 6
eventually 2 query 'count(weir_decisions_total{rule="login", outcome="allowed"} > 0)'

echo "An edit takes effect, and usage is kept"
edit '/name: login,/s/minute, requests_per_unit: 5/hour, requests_per_unit: 6/'
expect '200/5 200/4' logins bob 2
edit '/name: login,/s/requests_per_unit: 6/requests_per_unit: 8/; /name: search,/s/}/, on_store_failure: deny}/'
expect '200/5' logins bob 1

echo "Without Redis, each rule follows its policy"
compose stop redis
eventually 2 query 'count(weir_store_up == 0)'
expect 503/ ask cy /search
# Each replica allows its half of the 8.
tally() { logins "$@" | grep -o '[0-9]*/' | sort | uniq -c | xargs; }
expect '8 200/ 22 429/' tally cy 30
# What is left allows for a hit on the other replica too.
expect 200/6 logins dee 1

echo "With Redis back, counts are exact, from before the outage and during it"
compose start redis
eventually 2 query 'count(weir_store_up == 1 and weir_backlog_entries == 0)'
expect '200/4 200/3 200/2 200/1 200/0 429/0' logins bob 6
expect 429/0 logins cy 1
expect 200/6 logins dee 1

echo "Restarting each replica fails no request"
edit '/name: per_address,/s/2000/2000000/'
healthy() { docker inspect --format '{{.State.Health.Status}}' "$1"; }
for replica in $replicas; do
  docker restart "$replica" >/dev/null
  eventually healthy healthy "$replica"
done &
restarts=$! requests=0
while kill -0 $restarts 2>/dev/null; do
  expect 200/99 ask "user-$((++requests))" /
done
wait $restarts
((requests > 50)) || fail "only $requests requests ran"

echo "Prometheus has the alerts, and data for every panel"
alerts() { curl -fsS "$prometheus/api/v1/rules" | jq '[.data.groups[].rules[] | select(.health == "ok")] | length'; }
eventually "$(grep -c 'alert:' deploy/monitoring/alerts.yaml)" alerts
# A panel that lists rules hides those at zero.
panels=$(jq -r '.. | .expr? // empty | gsub("\\$job"; "weir") | gsub("\\$domain"; ".*")
  | gsub("\\$__rate_interval"; "5m") | gsub(" > 0"; "")' deploy/monitoring/dashboard.json)
while read -r panel; do
  expect '' query "absent($panel)"
done <<<"$panels"

if [[ ${monitors[*]} == *grafana ]]; then
  echo "Grafana shows the dashboard to anyone, and reaches Prometheus"
  grafana() { curl -fsS "$(compose port grafana 3000)/api/$1" | jq -r "$2"; }
  eventually Weir grafana dashboards/uid/weir .dashboard.title
  eventually 2 grafana 'datasources/proxy/uid/prometheus/api/v1/query?query=weir_rules_info' '.data.result | length'
else
  echo "NOT RUN: Grafana" >&2
fi
echo "Passed, with an image of $((size / 1000000)) MB and $requests requests during the restarts."
