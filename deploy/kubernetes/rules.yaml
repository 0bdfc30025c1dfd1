# envoy.yaml builds the descriptors that these rules match.
domain: api
descriptors:
  - key: remote_address
    log_value: true
    rate_limit: {name: per_address, unit: minute, requests_per_unit: 2000}

  - key: user
    rate_limit: {name: per_user, unit: minute, requests_per_unit: 100}
