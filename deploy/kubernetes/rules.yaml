# envoy.yaml builds the descriptors that these rules match.
domain: api

# One IPv6 /64 is one caller, and `Ann` is `ann`.
normalize: {remote_address: address, user: case}

descriptors:
  - key: remote_address
    log_value: true
    rate_limit: {name: per_address, unit: minute, requests_per_unit: 2000}

  - key: user
    rate_limit: {name: per_user, unit: minute, requests_per_unit: 100}
