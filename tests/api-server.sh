#!/usr/bin/env bash
# Applies the Kubernetes manifests to a real API server on loopback, under the restricted pod
# security profile. There is no node, so pods are admitted but never run. Needs micromamba.
#
#   CRDS=FOLDER tests/api-server.sh    with the real CRDs of the Prometheus Operator and Istio
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=tests/servers.sh
source tests/servers.sh

conda_forge manifests kustomize kubernetes-helm go-yq
conda_forge api-server etcd kubernetes-server kubernetes-client
PATH=$servers/manifests/bin:$servers/api-server/bin:$PATH
work=$(mktemp -d)
export KUBECONFIG=$work/kubeconfig KUBECACHEDIR=$work/cache
started=()

stop() {
  # The API server first, because it cannot stop without etcd.
  for pid in "${started[@]}"; do
    kill "$pid" 2>/dev/null || continue
    wait "$pid" || true
  done
  rm -rf "$work"
}
trap stop EXIT

# With a time limit, in case this script is killed.
start() {
  timeout --kill-after 10 300 "$@" &>"$work/$1.log" &
  started=($! "${started[@]}")
}

free_port() {
  python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'
}

start_api_server() {
  local etcd port token
  etcd=http://127.0.0.1:$(free_port) port=$(free_port) token=$(openssl rand -hex 16)
  openssl genrsa -out "$work/accounts.key" 2048
  echo "$token,admin,admin,system:masters" >"$work/tokens.csv"
  start etcd --data-dir "$work/etcd" --listen-client-urls "$etcd" --advertise-client-urls "$etcd" \
    --listen-peer-urls "http://127.0.0.1:$(free_port)"
  start kube-apiserver --etcd-servers "$etcd" --bind-address 127.0.0.1 --secure-port "$port" \
    --advertise-address 127.0.0.1 --endpoint-reconciler-type none --service-cluster-ip-range 10.0.0.0/24 \
    --cert-dir "$work" --token-auth-file "$work/tokens.csv" --authorization-mode RBAC \
    --service-account-issuer test --service-account-key-file "$work/accounts.key" \
    --service-account-signing-key-file "$work/accounts.key"
  {
    kubectl config set-cluster test --server "https://127.0.0.1:$port" --certificate-authority "$work/apiserver.crt"
    kubectl config set-credentials test --token "$token"
    kubectl config set-context test --cluster test --user test --namespace weir
    kubectl config use-context test
  } >/dev/null
  for _ in {1..90}; do
    kubectl get --raw /readyz &>/dev/null && return
    sleep 1
  done
  fail "the API server did not start: $(tail "$work"/*.log)"
}

apply() {
  kubectl apply --validate=strict --warnings-as-errors "$@"
}

# stand_in KIND GROUP VERSION: a CRD that takes any spec.
stand_in() {
  apply --filename - <<EOF
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: ${1,,}s.$2}
spec:
  group: $2
  scope: Namespaced
  names: {kind: $1, plural: ${1,,}s}
  versions:
    - name: $3
      served: true
      storage: true
      schema:
        openAPIV3Schema: {type: object, properties: {spec: {type: object, x-kubernetes-preserve-unknown-fields: true}}}
EOF
}

# pod_of DEPLOYMENT: the profile is enforced on pods only, and no controller is here to make them.
pod_of() {
  kubectl get deployment "$1" --output yaml |
    yq ".spec.template * {\"apiVersion\": \"v1\", \"kind\": \"Pod\", \"metadata\": {\"name\": \"$1\"}}"
}

# selects OBJECT SELECTOR_PATH TARGET: the selector finds the target, and nothing else of its kind.
selects() {
  local labels found
  labels=$(kubectl get "$1" --output yaml | yq "$2 | to_entries | map(.key + \"=\" + .value) | join(\",\")")
  found=$(kubectl get "${3%/*}" --selector "$labels" --output name)
  [[ $found == "$3" ]] || fail "$1 selects '$found', not $3"
}

start_api_server
if [[ -n ${CRDS:-} ]]; then
  kubectl create --filename "$CRDS"
else
  stand_in ServiceMonitor monitoring.coreos.com v1
  stand_in PrometheusRule monitoring.coreos.com v1
  stand_in EnvoyFilter networking.istio.io v1alpha3
fi
kubectl wait --for condition=Established customresourcedefinitions --all >/dev/null
kubectl create namespace istio-system
kubectl create namespace weir
kubectl label namespace weir pod-security.kubernetes.io/{enforce,warn}=restricted
kubectl create serviceaccount default

apply --kustomize deploy/kubernetes
apply --filename deploy/istio/envoy-filter.yaml
helm install least deploy/helm --set-file rules=config/api.yaml
helm install weir deploy/helm --set-file rules=config/api.yaml --values deploy/helm/ci/every-option.yaml
for deployment in app least-weir weir; do
  pod_of "$deployment" | apply --filename -
done

selects service/app .spec.selector pod/app
selects networkpolicy/app .spec.podSelector.matchLabels pod/app
selects service/weir .spec.selector pod/weir
selects networkpolicy/weir .spec.podSelector.matchLabels pod/weir
selects poddisruptionbudget/weir .spec.selector.matchLabels pod/weir
selects servicemonitor/weir .spec.selector.matchLabels service/weir

# Proof that the profile was in force.
said=$(pod_of weir | yq '.metadata.name = "root" | del(.spec.securityContext)' | apply --filename - 2>&1) &&
  fail "a pod that may run as root was admitted"
[[ $said == *"violates PodSecurity"* ]] || fail "$said"

echo "The API server accepts the manifests."
if [[ -z ${CRDS:-} ]]; then
  echo "NOT CHECKED: the specs of the ServiceMonitor, PrometheusRule and EnvoyFilter. Set CRDS to check them." >&2
fi
