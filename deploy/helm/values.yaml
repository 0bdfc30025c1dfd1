# None is published: build deploy/Dockerfile, and push it where your nodes can pull it.
image: weir
imagePullSecrets: []

# One of these two is required. An edit to either takes effect without a restart.
rules: "" # The text of a rule file: --set-file rules=config/api.yaml
rulesConfigMap: "" # Or a ConfigMap of your own, with a key for each .yaml file.

redis:
  # Without a password, as in redis://redis:6379. With no URL, one replica counts in memory.
  url: ""
  # The Secret that holds the password.
  secret: ""
  secretKey: password

# More than one needs Redis, as does autoscaling.
replicas: 1
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  cpuPercent: 80

# Threads in each replica. Raise the CPU request in step.
workers: 1
# No CPU limit: a throttled Weir holds up every request. The memory limit is for a full table of keys.
resources:
  requests: {cpu: 500m, memory: 64Mi}
  limits: {memory: 512Mi}

# Whoever reaches the gRPC port can spend anyone's allowance. Both lists hold NetworkPolicy peers:
#   - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: istio-system}}
networkPolicy:
  enabled: false
  envoy: []
  prometheus: []

# These need the Prometheus Operator, and whichever labels your Prometheus selects by.
serviceMonitor:
  enabled: false
  labels: {}
alerts:
  enabled: false
  labels: {}

# Any other setting is a WEIR_* variable. Certificates come in as volumes.
env: []
volumes: []
volumeMounts: []

podLabels: {}
podAnnotations: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
