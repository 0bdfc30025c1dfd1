# Budgets of tokens for envoy/llm.yaml, where an output token weighs 4. If you do not use that, delete this file.
domain: llm
normalize: {model: case}

descriptors:
  # Envoy says what each call reserves. A provider's error costs nothing.
  - key: tenant
    log_value: true
    # Over all models, since one model can have several names.
    rate_limit: {name: tenant_tokens, unit: hour, requests_per_unit: 10000000, reserve: 4096, refund_on: [4xx, 5xx]}
    descriptors:
      - key: model
        rate_limit: {name: model_tokens, unit: hour, requests_per_unit: 5000000, reserve: 4096, refund_on: [4xx, 5xx]}

  - key: identity
    value: missing
    reject: unauthenticated
