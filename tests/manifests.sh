#!/usr/bin/env bash
# Renders the Kubernetes manifests, and has Envoy and Weir check the configs inside them.
# tests/api-server.sh shows the same manifests to a real API server.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=tests/servers.sh
source tests/servers.sh

if ! command -v micromamba >/dev/null; then
  echo "NOT RUN: the checks of the Kubernetes manifests. Install micromamba to run them." >&2
  [[ -z ${CI:-} ]] || exit 1
  exit 0
fi
conda_forge manifests kustomize kubernetes-helm go-yq
envoys
PATH=$servers/manifests/bin:$PATH
WEIR=${WEIR:-target/debug/weir}
export ENVOY_DYNAMIC_MODULES_SEARCH_PATH=${WEIR%/*}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# same WHAT GOT EXPECTED
same() {
  [[ $2 == "$3" ]] || fail "$1: expected '$3', got '$2'"
}

# pick KIND EXPRESSION: fails if the manifests on standard input have no such thing.
pick() {
  yq --exit-status --no-doc "select(.kind == \"$1\") | $2"
}

kinds() {
  yq --no-doc .kind | sort | xargs
}

# Helm remarks on the link to the alerts each time, so its messages are shown only if it fails.
chart() {
  helm template weir deploy/helm --set-file rules=config/api.yaml "$@" 2>"$work/helm.log" ||
    fail "$(<"$work/helm.log")"
}

# refuses MESSAGE VALUES
refuses() {
  local said
  said=$(chart --set "$2" 2>&1) && fail "the chart accepts $2"
  [[ $said == *"$1"* ]] || fail "the chart refuses $2 for another reason: $said"
}

# agree ENVOY_CONFIG RULES
agree() {
  envoy --mode validate --log-level error --config-path "$1"
  "$WEIR" check --strict --envoy "$1" "$2"
}

# loads_in_oldest SHIPPED_FILE [ENVOY_CONFIG]
loads_in_oldest() {
  local version
  version=$(grep -oP '^# Needs Envoy \K\S+' "$1") || fail "$1 does not say which Envoy it needs"
  "envoy-$version" --mode validate --log-level error --config-path "${2:-$1}"
}

echo "The oldest Envoy for each file"
for config in envoy/*.yaml deploy/kubernetes/envoy.yaml; do
  loads_in_oldest "$config"
done

echo "The sidecar"
kustomize build deploy/kubernetes >"$work/sidecar.yaml"
pick ConfigMap '.data."envoy.yaml" | select(.)' <"$work/sidecar.yaml" >"$work/envoy.yaml"
pick ConfigMap '.data."rules.yaml" | select(.)' <"$work/sidecar.yaml" >"$work/rules.yaml"
agree "$work/envoy.yaml" "$work/rules.yaml"
"$WEIR" check --strict - --envoy - <"$work/sidecar.yaml"
same "the sidecars, in starting order" \
  "$(pick Deployment '.spec.template.spec.initContainers[] | select(.restartPolicy == "Always").name' <"$work/sidecar.yaml" | xargs)" \
  "weir envoy"
same "Weir's socket" \
  "$(pick Deployment '.spec.template.spec.initContainers[0].env[] | select(.name == "WEIR_GRPC").value' <"$work/sidecar.yaml")" \
  "unix:$(yq '.. | select(has("pipe")).pipe.path' "$work/envoy.yaml")"

echo "The module's pod"
kustomize build deploy/module >"$work/module.yaml"
pick ConfigMap '.data."envoy.yaml" | select(.)' <"$work/module.yaml" >"$work/envoy.yaml"
WEIR_RULES=deploy/module/rules.yaml loads_in_oldest "$work/envoy.yaml"
"$WEIR" check --strict - --envoy - <"$work/module.yaml"
same "the containers" "$(pick Deployment '.spec.template.spec.initContainers[].name' <"$work/module.yaml")" envoy
same "the mounts" \
  "$(pick Deployment '.spec.template.spec.initContainers[0].volumeMounts[].name' <"$work/module.yaml" | sort)" \
  "$(pick Deployment '.spec.template.spec.volumes[].name' <"$work/module.yaml" | sort)"

echo "Envoy Gateway's policy, as the text that it gives to the module"
kustomize build deploy/envoy-gateway >"$work/envoy-gateway.yaml"
"$WEIR" check --strict - <"$work/envoy-gateway.yaml"
POLICY=$(pick EnvoyExtensionPolicy '.spec.dynamicModule[0].config | to_json' <"$work/envoy-gateway.yaml") yq '
  (.. | select(has("filter_config")).filter_config) = {"@type": "type.googleapis.com/google.protobuf.StringValue", "value": strenv(POLICY)}
' deploy/module/envoy.yaml >"$work/envoy.yaml"
WEIR_RULES=deploy/envoy-gateway/rules.yaml envoy-1.38 --mode validate --log-level error --config-path "$work/envoy.yaml"

echo "The chart"
chart >"$work/least.yaml"
chart --values deploy/helm/ci/every-option.yaml >"$work/most.yaml"
chart --set replicas=3,redis.url=redis://redis >"$work/three.yaml"
helm template weir deploy/helm --set rulesConfigMap=mine 2>/dev/null >"$work/mine.yaml"
"$WEIR" check --strict - <"$work/most.yaml"
same "the defaults" "$(kinds <"$work/least.yaml")" "ConfigMap Deployment Service"
same "three replicas" "$(kinds <"$work/three.yaml")" "ConfigMap Deployment PodDisruptionBudget Service"
same "one's own ConfigMap" "$(pick Deployment '.spec.template.spec.volumes[].configMap.name' <"$work/mine.yaml")" mine
same "every option" "$(kinds <"$work/most.yaml")" \
  "ConfigMap Deployment HorizontalPodAutoscaler NetworkPolicy PodDisruptionBudget PrometheusRule Service ServiceMonitor"
same "the alerts" \
  "$(pick PrometheusRule '.spec.groups[].rules[].expr' <"$work/most.yaml")" \
  "$(yq '.groups[].rules[].expr' deploy/monitoring/alerts.yaml)"
pick ConfigMap '.data."rules.yaml"' <"$work/most.yaml" >"$work/rules.yaml"
agree envoy/envoy.yaml "$work/rules.yaml"

refuses "each would count alone" replicas=2
refuses "each would count alone" autoscaling.enabled=true
refuses "needs redis.url" redis.secret=weir-redis
refuses "must not hold a password" redis.url=redis://:hunter2@redis
refuses "either rules" rulesConfigMap=mine
refuses "who may call" networkPolicy.enabled=true
refuses "who may scrape" 'networkPolicy.enabled=true,networkPolicy.envoy[0].ipBlock.cidr=10.0.0.0/8,serviceMonitor.enabled=true'

echo "An edit to the rules reaches running pods"
cp -r deploy/kubernetes "$work/edited"
echo "# An edit." >>"$work/edited/rules.yaml"
diff <(pick Deployment . <"$work/sidecar.yaml") <(kustomize build "$work/edited" | pick Deployment .) ||
  fail "an edit to the rules replaces the sidecar's pods"
diff <(pick Deployment . <"$work/least.yaml") <(chart --set-file rules="$work/edited/rules.yaml" | pick Deployment .) ||
  fail "an edit to the rules replaces the chart's pods"
if grep -E 'subPath(Expr)?"?:' "$work"/{sidecar,module,envoy-gateway,least,most}.yaml; then
  fail "a file mounted by subPath is never updated"
fi

echo "Weir knows every variable that the manifests set"
help=$("$WEIR" serve --help)
variables=$(grep -ohE 'WEIR_[A-Z_]+' "$work"/{sidecar,module,envoy-gateway,most}.yaml)
for variable in $variables; do
  grep -qw "$variable" <<<"$help" || fail "Weir has no setting $variable"
done

echo "Istio's patches, applied to a bare gateway"
# shellcheck disable=SC2016 # The variable is yq's.
yq 'explode(.) | (.spec.configPatches | map({.applyTo: .patch.value}) | .[] as $patch ireduce ({}; . * $patch)) as $patch | {
  "static_resources": {
    "clusters": [$patch.CLUSTER],
    "listeners": [{
      "address": {"socket_address": {"address": "127.0.0.1", "port_value": 10000}},
      "filter_chains": [{"filters": [{"name": "envoy.filters.network.http_connection_manager", "typed_config": $patch.NETWORK_FILTER.typed_config * {
        "stat_prefix": "gateway",
        "use_remote_address": true,
        "route_config": {"virtual_hosts": [{
          "name": "all", "domains": ["*"], "routes": [{"match": {"prefix": "/"}, "route": {"cluster": "weir"}}]
        } * $patch.VIRTUAL_HOST]},
        "http_filters": [$patch.HTTP_FILTER, {"name": "envoy.filters.http.router", "typed_config": {
          "@type": "type.googleapis.com/envoy.extensions.filters.http.router.v3.Router"
        }}]
      }}]}]
    }]
  }
}' deploy/istio/envoy-filter.yaml >"$work/gateway.yaml"
agree "$work/gateway.yaml" deploy/istio/rules.yaml
loads_in_oldest deploy/istio/envoy-filter.yaml "$work/gateway.yaml"

echo "The manifests are in order."
