# Tests of ../login.yaml.
rules: ../login.yaml

x-ann: &ann ["path=/login,username=ann", "path=/login,remote_address=192.0.2.1"]

tests:
  - name: five failures lock a name for an hour
    steps:
      - {call: *ann, times: 6, end: {status: 401}, allowed: 5, rule: failures_of_name, retry_after: 1h}
      - {call: *ann, at: 1h, expect: allowed}

  - name: a success clears the name, but not the address
    steps:
      - {call: *ann, times: 4, end: {status: 401}, expect: allowed}
      - {call: *ann, end: {status: 200}, expect: allowed}
      - {call: "path=/login,username=ann", left: 4}
      - {call: "path=/login,remote_address=192.0.2.1", left: 15}
