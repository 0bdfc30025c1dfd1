# Tests of ../api.yaml. `weir test` runs them on a virtual clock, each with fresh counters.
rules: ../api.yaml

tests:
  - name: five logins a minute, in any spelling
    steps:
      - {call: "path=/login,user=ann", times: 5, every: 1s, expect: allowed, left: 0}
      - {call: "path=/LOGIN/,user=Ann", at: 10s, expect: over_limit, rule: login, retry_after: 50s}
      - {call: "path=/login,user=bob", expect: allowed, left: 4}
      - {call: "path=/login,user=ann", at: 1m, times: 5, allowed: 1}

  - name: a paid plan takes the place of the usual limit
    steps:
      - {call: [user=ann, "plan=free,user=ann"], times: 2000, allowed: 100}
      - {call: [user=bob, "plan=pro,user=bob"], times: 2000, allowed: 1000}

  - name: the free plan starts again at midnight
    start: 2027-03-01T23:00:00Z
    steps:
      - {call: "plan=free,user=ann", times: 10001, allowed: 10000, retry_after: 1h}
      - {call: "plan=free,user=ann", at: 1h, expect: allowed, left: 9999}

  - name: three exports at once
    steps:
      - {call: "path=/export,user=ann", times: 5, allowed: 3, rule: export}
      - {end: {calls: 1}}
      - {call: "path=/export,user=ann", times: 5, allowed: 1}

  - name: a call with no user is refused where one is needed
    steps:
      - {call: identity=missing, expect: unauthenticated}

  - name: a flood cannot take the whole ceiling
    steps:
      - {call: "service=all,remote_address=192.0.2.66", times: 30000, allowed: 9500}
      - {call: "service=all,remote_address=192.0.2.66", expect: over_share}
      - {call: "service=all,remote_address=192.0.2.1", times: 500, expect: allowed}
