# Prometheus alerts for Weir. Replicas that share a namespace and a job are taken for one service.
groups:
  - name: weir
    rules:
      - alert: WeirDecidingWithoutRedis
        expr: |
          sum by (namespace, job) (rate(weir_decisions_total{outcome=~"local_.*|failed_.*"}[5m]))
            / sum by (namespace, job) (rate(weir_decisions_total[5m])) > 0.01
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of decisions are made without Redis."
          description: >-
            Each rule is following its on_store_failure policy. Check that Redis is up, has memory
            left, and answers within Envoy's timeout. Weir needs no restart when it is back.

      - alert: WeirRedisErrors
        # `for` outlasts the window, so that one failover raises nothing.
        expr: sum by (namespace, job) (rate(weir_redis_errors_total[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Trips or connections to Redis keep failing.
          description: >-
            Weir's log has the error. Check Redis's address, password, ACL and memory, and the
            network in between.

      - alert: WeirRedisMisconfigured
        expr: max by (namespace, job) (weir_store_misconfigured) == 1
        labels: {severity: critical}
        annotations:
          summary: Redis has never answered a replica, which therefore counts alone.
          description: >-
            This is a wrong password, certificate or ACL, and not an outage, so waiting will not
            help. `weir top` and the status page have the error.

      - alert: WeirRedisEvicting
        expr: max by (namespace, job) (increase(weir_redis_evicted_keys_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Redis is evicting keys, so callers may get fresh allowances.
          description: >-
            Replicas restore only the counters that they know. Give Redis more memory, and set
            maxmemory-policy to noeviction. The status page shows the policy.

      - alert: WeirReloadFailed
        expr: max by (namespace, job) (weir_rules_stale) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The latest change to the rules was refused.
          description: >-
            The last good rules are in force, but a replica that restarts now will not come up.
            Run `weir check` on the rules, and fix or revert the change.

      - alert: WeirRulesDiffer
        expr: count by (namespace, job) (count by (namespace, job, version) (weir_rules_info)) > 1
        # A ConfigMap takes a minute or two to reach every pod.
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Replicas are on {{ $value }} versions of the rules.
          description: >-
            Find the odd ones in weir_rules_info. Look for a stalled rollout, or a ConfigMap
            mounted by subPath, which never updates.

      - alert: WeirDenialSurge
        # The floor keeps a quiet rule from alerting on a handful.
        expr: |
          sum by (namespace, job, domain, rule) (rate(weir_decisions_total{outcome=~"denied|local_denied"}[5m])) > 10
            > 5 * sum by (namespace, job, domain, rule) (rate(weir_decisions_total{outcome=~"denied|local_denied"}[5m] offset 1h))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.rule }} denies {{ $value | humanize }} a second, over five times as many as an hour ago."
          description: >-
            Run `weir top`. A few keys mean a client that misbehaves, and the limit is doing its
            job. Many mean a limit that is too low: check the last change to the rules.

      - alert: WeirNewKeySurge
        expr: |
          sum by (namespace, job, domain, rule) (rate(weir_new_counters_total[5m])) > 100
            > 5 * sum by (namespace, job, domain, rule) (rate(weir_new_counters_total[5m] offset 1h))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.rule }} sees {{ $value | humanize }} new keys a second, over five times as many as an hour ago."
          description: >-
            A client may be changing its key or address to get a fresh allowance. Check that the
            key comes from authentication, add a limit on something wider, and watch Redis's memory.

      - alert: WeirSlowDecisions
        expr: histogram_quantile(0.99, sum by (namespace, job, le) (rate(weir_call_duration_seconds_bucket[5m]))) > 0.005
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The p99 of a decision is {{ $value | humanizeDuration }}.
          description: >-
            If weir_redis_duration_seconds is as high, look at Redis's CPU and its distance from
            Weir. If not, give Weir more CPU or more replicas.

      - alert: WeirSyncLag
        expr: max by (namespace, job) (weir_sync_lag_seconds) > 0.5
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A replica has hits that have waited {{ $value | humanizeDuration }} to reach Redis.
          description: >-
            Replicas learn late of each other's usage, so together they may pass a limit. Check
            that Redis is up, then its latency, then Weir's CPU.
