# An app, Envoy and Weir in one pod. Needs Kubernetes 1.30 or later. See docs/deploy.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - deployment.yaml
  - service.yaml
  - network-policy.yaml

configMapGenerator:
  # Weir reloads its rules, so this name stays the same and an edit restarts nothing.
  - name: weir-rules
    files: [rules.yaml]
    options: {disableNameSuffixHash: true}
  # Envoy reads its file once, so this name gets a hash and an edit replaces the pods.
  - name: envoy
    files: [envoy.yaml]
