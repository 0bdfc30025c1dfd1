# Weir's rules. Save this file and the change is live within two seconds, with usage kept.
# `weir check` finds mistakes. envoy/envoy.yaml builds the descriptors that these rules match.
domain: api

# While Redis is down: local (each replica limits at its share), allow, or deny (503).
on_store_failure: local

# /LOGIN/ is /login, Ann is ann, and one IPv6 /64 is one caller.
# If your user ids can differ only in case, take out `user`.
normalize: {path: path, user: case, remote_address: address}

# Capacity that callers share. While it is short, each is held to a fair share, so a flood cannot take it all.
pools:
  ceiling: {unit: second, requests_per_unit: 10000}
  all_exports: {algorithm: concurrency, max_in_flight: 50}

descriptors:
  # Each user. With no `value`, every value of the key has its own counter.
  - key: user
    rate_limit: {name: per_user, unit: minute, requests_per_unit: 100}

  # By plan. A paid plan's limit takes the place of the one above.
  - key: plan
    value: free
    descriptors:
      - key: user
        rate_limit: {name: free_plan, algorithm: fixed_window, unit: day, requests_per_unit: 10000}
  - key: plan
    value: pro
    descriptors:
      - key: user
        rate_limit: {name: pro_plan, unit: minute, requests_per_unit: 1000, replaces: [{name: per_user}]}

  # Each address, however many users share it.
  - key: remote_address
    log_value: true # Not a secret, so logs and the status page may show it.
    rate_limit: {name: per_address, unit: minute, requests_per_unit: 2000}
    descriptors:
      # No one address takes every export slot. Hanging up frees a slot, so starts are limited too.
      - key: path
        value: /export
        rate_limits:
          - {name: address_exports, algorithm: concurrency, max_in_flight: 10}
          - {name: address_export_starts, unit: minute, requests_per_unit: 30}
          - {pool: all_exports}
      - key: path

  # Each endpoint, and each user on it.
  - key: path
    value: /login
    rate_limit: {unit: second, requests_per_unit: 200}
    descriptors:
      - key: user
        rate_limit: {name: login, unit: minute, requests_per_unit: 5}
  - key: path
    value: /search
    rate_limit: {unit: second, requests_per_unit: 1000}
    descriptors:
      - key: user
        rate_limit: {name: search, unit: minute, requests_per_unit: 100}
  - key: path
    value: /export
    rate_limit: {unlimited: true}
    descriptors:
      - key: user
        rate_limits:
          - {name: export, algorithm: concurrency, max_in_flight: 3, lease: 60s}
          - {name: export_starts, unit: minute, requests_per_unit: 20}
  # Other endpoints have no limit of their own. Saying so keeps them out of the unmatched metric.
  - key: path
    rate_limit: {unlimited: true}
    descriptors:
      - key: user

  # A caller with no user is limited by address.
  - key: caller
    value: anonymous
    descriptors:
      - key: remote_address
        log_value: true
        rate_limit: {name: anonymous, unit: minute, requests_per_unit: 60}
        descriptors:
          - key: path
            value: /login
            rate_limit: {name: anonymous_login, unit: minute, requests_per_unit: 5}
          - key: path

  # A budget of model tokens, with 400 held for each call until its response says how many it used.
  # envoy/llm.yaml needs no such help from the app.
  - key: budget
    value: tokens
    descriptors:
      - key: user
        rate_limit: {name: tokens, unit: hour, requests_per_unit: 1000, reserve: 400, refund_on: [5xx]}

  # Endpoints that need a user answer 401 without one.
  - key: identity
    value: missing
    reject: unauthenticated

  # A ceiling on everything, shared among addresses.
  - key: service
    value: all
    descriptors:
      - key: remote_address
        log_value: true
        rate_limit: {pool: ceiling}
