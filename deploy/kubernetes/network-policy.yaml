apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: app
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: app}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 10000}]
    # Weir's metrics.
    - ports: [{port: 8080}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
