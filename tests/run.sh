#!/usr/bin/env bash
# Installs whichever test servers are missing, and runs every test. Arguments go to the test
# harness, so `tests/run.sh envoy` runs the tests with "envoy" in their names.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=tests/servers.sh
source tests/servers.sh

skipped=()
debian redis-server redis-server
debian etcd etcd-server
debian etcdctl etcd-client
debian nutcracker nutcracker
debian chromium chromium
debian chromedriver chromium-driver
debian openssl openssl
debian readelf binutils
envoys
if command -v micromamba >/dev/null; then
  conda_forge valkey valkey-server
  conda_forge redis8 'redis-server>=8'
  conda_forge redis6 redis-server=6.2
  export REDIS_6_SERVER=$servers/redis6/bin/redis-server
  export VALKEY_SERVER=$servers/valkey/bin/valkey-server REDIS_8_SERVER=$servers/redis8/bin/redis-server
elif [[ -n ${CI:-} ]]; then
  echo "micromamba is needed for the servers that come from conda-forge" >&2
  exit 1
else
  skipped=(--skip conda_forge)
fi

# With the tests' dependencies, so that nothing is compiled twice. It builds the module too.
cargo build --locked --workspace --lib --bins --tests --features weir-envoy/test-panics

# Most tests wait on a server, so more of them than there are cores can run at once.
cargo test --locked -- --include-ignored --test-threads 4 "${skipped[@]}" "$@"

if (($# == 0)); then
  tests/manifests.sh
  tests/monitoring.sh
fi

if ((${#skipped[@]})); then
  echo "NOT RUN: the tests named conda_forge. Install micromamba to run them." >&2
fi
