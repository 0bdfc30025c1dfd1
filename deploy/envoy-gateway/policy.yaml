# Limits every route of the Gateway named eg. A route's own policy takes this one's place, and may
# have another `domain`, `context` or `cost`. All of them share one Weir.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyExtensionPolicy
metadata:
  name: weir
spec:
  targetRefs:
    - {group: gateway.networking.k8s.io, kind: Gateway, name: eg}
  dynamicModule:
    - name: weir
      filterName: weir
      config: {domain: gateway}
