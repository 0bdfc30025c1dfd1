domain: api

# One IPv6 /64 is one caller, and `Ann` is `ann`.
normalize: {remote_address: address, account: case}

# A caller with no x-user-id has the account anonymous:<address>.
authz:
  anonymous: allow
  descriptors: [[remote_address], [account]]

descriptors:
  - key: remote_address
    log_value: true
    rate_limit: {name: per_address, unit: minute, requests_per_unit: 2000}

  - key: account
    rate_limit: {name: per_user, unit: minute, requests_per_unit: 100}
