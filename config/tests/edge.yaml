# Tests of ../edge.yaml, with the descriptors that its `authz` block builds.
rules: ../edge.yaml

tests:
  - name: no one key uses all of its account's allowance
    steps:
      - {call: ["plan=pro,account=acme", "account=acme,key_id=ci"], times: 700, allowed: 600, rule: per_key}
      - {call: ["plan=pro,account=acme", "account=acme,key_id=web"], times: 700, allowed: 400, rule: pro_plan}

  - name: one IPv6 network is one caller
    steps:
      - {call: "remote_address=2001:db8::1", times: 2000, expect: allowed}
      - {call: "remote_address=2001:db8::2", expect: over_limit}
