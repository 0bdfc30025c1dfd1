# Weir inside Envoy Gateway's proxies. Needs Envoy Gateway 1.8 and Kubernetes 1.35, or later. See docs/module.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [proxy.yaml, policy.yaml]

configMapGenerator:
  # Where the proxies run. Weir reloads its rules, so the name stays the same and an edit restarts nothing.
  - name: weir-rules
    namespace: envoy-gateway-system
    files: [rules.yaml]
    options: {disableNameSuffixHash: true}
