# Tests of ../llm.yaml.
rules: ../llm.yaml

tests:
  - name: calls made at once stay inside the budget, and are settled at their true cost
    steps:
      - {call: "tenant=acme,model=m", cost: 2000000, times: 3, allowed: 2}
      - {end: {status: 200, cost: 500}}
      - {call: "tenant=acme,model=m", cost: 0, left: 4999000}

  - name: a provider's error costs nothing
    steps:
      - {call: "tenant=acme,model=m", cost: 5000000, times: 3, end: {status: 503}, expect: allowed}
      - {call: "tenant=acme,model=m", cost: 5000001, expect: too_large}
