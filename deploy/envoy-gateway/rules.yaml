domain: gateway

# One IPv6 /64 is one caller.
normalize: {remote_address: address}

authz:
  anonymous: allow
  descriptors: [[remote_address]]

descriptors:
  - key: remote_address
    log_value: true
    rate_limit: {name: per_address, unit: minute, requests_per_unit: 2000}
