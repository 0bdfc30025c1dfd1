# Has Istio's ingress gateway ask Weir about every request, by client address. It expects:
#
#   helm install weir deploy/helm --namespace weir --set-file rules=deploy/istio/rules.yaml …
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata:
  name: weir
  namespace: istio-system
spec:
  workloadSelector:
    labels: {istio: ingressgateway}
  configPatches:
    # Istio's own cluster for a headless Service does not balance. This one has no mesh TLS.
    - applyTo: CLUSTER
      match: {context: GATEWAY}
      patch:
        operation: ADD
        value:
          name: weir
          type: STRICT_DNS
          connect_timeout: 1s
          typed_extension_protocol_options:
            envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
              "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
              explicit_http_config: {http2_protocol_options: {}}
          # Takes a stopping replica out sooner than DNS does.
          health_checks:
            - grpc_health_check: {}
              timeout: 1s
              interval: 1s
              no_traffic_interval: 1s
              unhealthy_threshold: 1
              healthy_threshold: 1
          load_assignment:
            cluster_name: weir
            endpoints:
              - lb_endpoints:
                  - endpoint: {address: {socket_address: {address: weir.weir.svc.cluster.local, port_value: 8081}}}

    - applyTo: HTTP_FILTER
      match:
        context: GATEWAY
        listener:
          filterChain:
            filter:
              name: envoy.filters.network.http_connection_manager
              subFilter: {name: envoy.filters.http.router}
      patch:
        operation: INSERT_BEFORE
        value:
          name: envoy.filters.http.ratelimit
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
            domain: gateway
            timeout: 0.05s
            failure_mode_deny: false
            rate_limit_service:
              transport_api_version: V3
              grpc_service:
                envoy_grpc: {cluster_name: weir}

    - applyTo: VIRTUAL_HOST
      match: {context: GATEWAY}
      patch:
        operation: MERGE
        value:
          rate_limits:
            # Behind a load balancer, set Istio's numTrustedProxies, or this is the balancer's address.
            - actions: [{remote_address: {}}]
