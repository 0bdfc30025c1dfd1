# The sidecar's pod, with Weir inside Envoy instead. Needs Kubernetes 1.35 or later. See docs/module.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [../kubernetes]
patches: [{path: deployment.yaml}]

configMapGenerator:
  - name: weir-rules
    behavior: replace
    files: [rules.yaml]
    options: {disableNameSuffixHash: true}
  - name: envoy
    behavior: replace
    files: [envoy.yaml]
