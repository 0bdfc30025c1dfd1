# Every option turned on, for the tests, and as an example.
image: registry.example.com/weir:1
imagePullSecrets: [{name: registry}]

redis:
  url: rediss://weir@redis:6379
  secret: weir-redis
autoscaling: {enabled: true}

networkPolicy:
  enabled: true
  envoy:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: istio-system}}
  prometheus:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
serviceMonitor: {enabled: true, labels: {release: prometheus}}
alerts: {enabled: true, labels: {release: prometheus}}

env:
  - {name: WEIR_LOG_FORMAT, value: json}
  - {name: WEIR_REDIS_CA, value: /etc/redis-ca/ca.crt}
volumes:
  - {name: redis-ca, secret: {secretName: redis-ca}}
volumeMounts:
  - {name: redis-ca, mountPath: /etc/redis-ca, readOnly: true}

podLabels: {sidecar.istio.io/inject: "false"}
podAnnotations: {example.com/team: platform}
priorityClassName: system-cluster-critical
nodeSelector: {kubernetes.io/os: linux}
tolerations: [{key: edge, operator: Exists}]
