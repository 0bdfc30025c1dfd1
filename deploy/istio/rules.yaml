# envoy-filter.yaml builds the descriptor that this rule matches.
domain: gateway
descriptors:
  - key: remote_address
    log_value: true
    rate_limit: {name: per_address, unit: minute, requests_per_unit: 2000}
