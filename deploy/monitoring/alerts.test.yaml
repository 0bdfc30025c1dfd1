# For `promtool test rules`, which tests/monitoring.sh runs. In each test, the job named
# `bad` must alert, and the other jobs come as close as they can without.
rule_files: [alerts.yaml]

tests:
  - name: more than 1 % decided without Redis
    interval: 1m
    input_series:
      # It takes all four outcomes to pass 1 %.
      - {series: 'weir_decisions_total{job="bad", outcome="allowed"}', values: 0+988x10}
      - {series: 'weir_decisions_total{job="bad", outcome="local_allowed"}', values: 0+3x10}
      - {series: 'weir_decisions_total{job="bad", outcome="local_denied"}', values: 0+3x10}
      - {series: 'weir_decisions_total{job="bad", outcome="failed_open"}', values: 0+3x10}
      - {series: 'weir_decisions_total{job="bad", outcome="failed_closed"}', values: 0+3x10}
      - {series: 'weir_decisions_total{job="under", outcome="denied"}', values: 0+991x10}
      - {series: 'weir_decisions_total{job="under", outcome="local_allowed"}', values: 0+9x10}
      - {series: 'weir_decisions_total{job="idle", outcome="local_allowed"}', values: 7x10}
    promql_expr_test:
      - {eval_time: 2m, expr: &firing 'count by (alertname, job) (ALERTS{alertstate="firing"})', exp_samples: []}
      - {eval_time: 10m, expr: *firing, exp_samples: [{labels: '{alertname="WeirDecidingWithoutRedis", job="bad"}', value: 1}]}

  - name: Redis errors that go on
    interval: 1m
    input_series:
      - {series: 'weir_redis_errors_total{job="bad"}', values: 0+1x10}
      - {series: 'weir_redis_errors_total{job="one_failover"}', values: 0 50x9}
    promql_expr_test:
      - {eval_time: 2m, expr: *firing, exp_samples: []}
      - {eval_time: 6m, expr: *firing, exp_samples: [{labels: '{alertname="WeirRedisErrors", job="bad"}', value: 1}]}

  - name: a Redis that has never answered, and not one that is down
    interval: 1m
    input_series:
      - {series: 'weir_store_misconfigured{job="bad"}', values: 1 1}
      - {series: 'weir_store_misconfigured{job="outage"}', values: 0 0}
    promql_expr_test:
      - {eval_time: 1m, expr: *firing, exp_samples: [{labels: '{alertname="WeirRedisMisconfigured", job="bad"}', value: 1}]}

  - name: evictions, until they stop
    interval: 1m
    input_series:
      - {series: 'weir_redis_evicted_keys_total{job="bad"}', values: 0 0 7x20}
      - {series: 'weir_redis_evicted_keys_total{job="long_ago"}', values: 7x22}
    promql_expr_test:
      - {eval_time: 3m, expr: *firing, exp_samples: [{labels: '{alertname="WeirRedisEvicting", job="bad"}', value: 1}]}
      - {eval_time: 20m, expr: *firing, exp_samples: []}

  - name: a refused change, until it is fixed
    interval: 1m
    input_series:
      - {series: 'weir_rules_stale{job="bad", instance="a"}', values: 0 1 1 1 0}
      - {series: 'weir_rules_stale{job="bad", instance="b"}', values: 0 0 0 0 0}
      - {series: 'weir_rules_stale{job="fixed_at_once"}', values: 0 0 1 0 0}
    promql_expr_test:
      - {eval_time: 2m, expr: *firing, exp_samples: [{labels: '{alertname="WeirReloadFailed", job="bad"}', value: 1}]}
      - {eval_time: 4m, expr: *firing, exp_samples: []}

  - name: replicas on different rules
    interval: 1m
    input_series:
      - {series: 'weir_rules_info{job="bad", instance="a", version="new"}', values: 1x15}
      - {series: 'weir_rules_info{job="bad", instance="b", version="old"}', values: 1x15}
      - {series: 'weir_rules_info{job="rollout", instance="a", version="new"}', values: 1x15}
      - {series: 'weir_rules_info{job="rollout", instance="b", version="old"}', values: 1x4 stale}
      - {series: 'weir_rules_info{job="rollout", instance="b", version="new"}', values: _x5 1x10}
      - {series: 'weir_rules_info{job="two_services", namespace="a", version="new"}', values: 1x15}
      - {series: 'weir_rules_info{job="two_services", namespace="b", version="old"}', values: 1x15}
    promql_expr_test:
      - {eval_time: 4m, expr: *firing, exp_samples: []}
      - {eval_time: 15m, expr: *firing, exp_samples: [{labels: '{alertname="WeirRulesDiffer", job="bad"}', value: 1}]}

  - name: a surge of denials
    interval: 1m
    input_series:
      - {series: 'weir_decisions_total{job="bad", rule="login", outcome="denied"}', values: 0+600x70 45600+3600x15}
      - {series: 'weir_decisions_total{job="bad", rule="always_busy", outcome="denied"}', values: 0+60000x85}
      - {series: 'weir_decisions_total{job="fourfold", outcome="denied"}', values: 0+600x70 44400+2400x15}
      - {series: 'weir_decisions_total{job="a_handful", outcome="denied"}', values: 0x70 0+540x15}
      - {series: 'weir_decisions_total{job="shadow", outcome="shadow"}', values: 0x70 0+3600x15}
    promql_expr_test:
      - {eval_time: 76m, expr: *firing, exp_samples: []}
      - {eval_time: 85m, expr: *firing, exp_samples: [{labels: '{alertname="WeirDenialSurge", job="bad"}', value: 1}]}

  - name: a surge of new keys
    interval: 1m
    input_series:
      - {series: 'weir_new_counters_total{job="bad", rule="user"}', values: 0+6000x70 456000+36000x15}
      - {series: 'weir_new_counters_total{job="bad", rule="always_busy"}', values: 0+600000x85}
      - {series: 'weir_new_counters_total{job="fourfold"}', values: 0+6000x70 444000+24000x15}
      - {series: 'weir_new_counters_total{job="a_handful"}', values: 0x70 0+5400x15}
      - {series: 'weir_new_counters_total{job="just_installed"}', values: _x70 0+36000x15}
    promql_expr_test:
      - {eval_time: 76m, expr: *firing, exp_samples: []}
      - {eval_time: 85m, expr: *firing, exp_samples: [{labels: '{alertname="WeirNewKeySurge", job="bad"}', value: 1}]}

  - name: p99 above 5 ms
    interval: 1m
    input_series:
      - {series: 'weir_call_duration_seconds_bucket{job="bad", le="0.005"}', values: 0+989x15}
      - {series: 'weir_call_duration_seconds_bucket{job="bad", le="0.01"}', values: 0+1000x15}
      - {series: 'weir_call_duration_seconds_bucket{job="bad", le="+Inf"}', values: 0+1000x15}
      - {series: 'weir_call_duration_seconds_bucket{job="under", le="0.005"}', values: 0+991x15}
      - {series: 'weir_call_duration_seconds_bucket{job="under", le="0.01"}', values: 0+1000x15}
      - {series: 'weir_call_duration_seconds_bucket{job="under", le="+Inf"}', values: 0+1000x15}
    promql_expr_test:
      - {eval_time: 5m, expr: *firing, exp_samples: []}
      - {eval_time: 15m, expr: *firing, exp_samples: [{labels: '{alertname="WeirSlowDecisions", job="bad"}', value: 1}]}

  - name: sync lag above 500 ms
    interval: 1m
    input_series:
      - {series: 'weir_sync_lag_seconds{job="bad", instance="a"}', values: 0.6x5}
      - {series: 'weir_sync_lag_seconds{job="bad", instance="b"}', values: 0.1x5}
      - {series: 'weir_sync_lag_seconds{job="under", instance="a"}', values: 0.4x5}
      - {series: 'weir_sync_lag_seconds{job="under", instance="b"}', values: 0.4x5}
      - {series: 'weir_sync_lag_seconds{job="one_spike"}', values: 0 0 0 0 0 3}
    promql_expr_test:
      - {eval_time: 5m, expr: *firing, exp_samples: [{labels: '{alertname="WeirSyncLag", job="bad"}', value: 1}]}
