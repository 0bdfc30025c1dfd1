# Limits on failed logins, for envoy/login.yaml. If you do not use that, delete this file.
domain: login
normalize: {path: path, username: case, remote_address: address}

descriptors:
  # Each try is charged before the app sees it, so guesses made at once cannot slip through.
  - key: path
    value: /login
    descriptors:
      - key: username
        rate_limit: {name: failures_of_name, unit: hour, requests_per_unit: 5, reset_on: [2xx]}
      # A body that is not JSON, or has no name, might still mean something to the app.
      - key: username
        value: (unreadable)
        reject: unauthenticated
      # A success must not clear this one, or one real account would buy endless guesses.
      - key: remote_address
        log_value: true
        rate_limit: {name: failures_of_address, unit: hour, requests_per_unit: 20, refund_on: [2xx]}

  # Other paths with "login" in them.
  - key: path
    descriptors:
      - key: username
      - key: remote_address
