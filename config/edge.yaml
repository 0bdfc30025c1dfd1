# Keys, plans and limits for envoy/ext_authz.yaml, where Weir sees each request and builds the
# descriptors itself. If you use only the rate limit filter, delete this file.
domain: edge

# /LOGIN/ is /login, and one IPv6 /64 is one caller.
normalize: {path: path, remote_address: address}

authz:
  api_keys:
    header: x-api-key # Or `Authorization: Bearer KEY`.
    # `weir keygen --account acme --plan pro` prints a new key and its line for this list.
    keys:
  # Callers whose token Envoy's jwt_authn has verified, by these claims.
  jwt: {account: sub, plan: plan}
  anonymous: reject
  # The load balancers in front of Envoy, whose X-Forwarded-For is believed.
  trusted_proxies: []
  descriptors:
    - [remote_address]
    - [plan, account]
    - [account, key_id]
    - [path, account]

descriptors:
  # This applies before the key is checked, so it also ends the guessing of keys.
  - key: remote_address
    log_value: true
    rate_limit: {name: per_address, unit: minute, requests_per_unit: 2000}

  # All the keys of an account share its allowance.
  - key: plan
    value: pro
    descriptors:
      - key: account
        log_value: true
        rate_limit: {name: pro_plan, unit: minute, requests_per_unit: 1000}
  - key: plan
    descriptors:
      - key: account
        log_value: true
        rate_limit: {name: other_plans, unit: minute, requests_per_unit: 100}

  # No one key may use all of it.
  - key: account
    log_value: true
    descriptors:
      - key: key_id
        log_value: true
        rate_limit: {name: per_key, unit: minute, requests_per_unit: 600}

  - key: path
    value: /login
    descriptors:
      - key: account
        log_value: true
        rate_limit: {name: login, unit: minute, requests_per_unit: 5}
  - key: path
    descriptors:
      - key: account
