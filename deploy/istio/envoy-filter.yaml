# Has Istio's ingress gateway ask Weir about every request, by client address. It expects:
#
#   helm install weir deploy/helm --namespace weir --set-file rules=deploy/istio/rules.yaml …
# Needs Envoy 1.36 or later.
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
          # The defaults, of 1,024 calls and 3 retries at once, would fail part of a burst.
          circuit_breakers:
            thresholds: [{max_requests: 100000, max_pending_requests: 100000, max_retries: 100000}]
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
            # Long, because its clock runs while Envoy itself works through a burst. A slow
            # Redis costs only weir-store-timeout.
            timeout: 5s
            # If Weir itself cannot be asked, requests get 503. With false, they pass.
            failure_mode_deny: true
            status_on_error: {code: ServiceUnavailable}
            rate_limit_service:
              transport_api_version: V3
              grpc_service:
                envoy_grpc: {cluster_name: weir}
                initial_metadata: [{key: weir-store-timeout, value: 50ms}, {key: weir-leases, value: "1"}]
                # Only where the call never reached Weir, so nothing is charged twice.
                retry_policy:
                  retry_on: connect-failure,refused-stream
                  num_retries: 2
                  # Envoy also takes max_interval as each try's timeout, so keep it long.
                  retry_back_off: {base_interval: 0.001s, max_interval: 60s}

    - applyTo: NETWORK_FILTER
      match:
        context: GATEWAY
        listener:
          filterChain:
            filter: {name: envoy.filters.network.http_connection_manager}
      patch:
        operation: MERGE
        value:
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
            # What one client can make Envoy and Weir work on at once.
            max_request_headers_kb: 32
            http2_protocol_options: {max_concurrent_streams: 1024}
            local_reply_config:
              mappers:
                # Weir could not be asked.
                - filter: {response_flag_filter: {flags: [RLSE]}}
                  headers_to_add: [{header: {key: retry-after, value: "1"}}]
                  body: {inline_string: '{"error":"Service temporarily unavailable. Please try again."}'}
                  body_format_override: &json
                    content_type: application/json
                    text_format_source: {inline_string: "%LOCAL_REPLY_BODY%"}
                # Every refusal from Weir would be a 429, but not all are about the client's rate.
                - status_code: 503
                  body_format_override: *json
                  filter:
                    metadata_filter:
                      match_if_key_not_found: false
                      matcher:
                        filter: envoy.filters.http.ratelimit
                        path: [{key: verdict}]
                        value: {string_match: {exact: unavailable}}
                - status_code: 401
                  body_format_override: *json
                  filter:
                    metadata_filter:
                      match_if_key_not_found: false
                      matcher:
                        filter: envoy.filters.http.ratelimit
                        path: [{key: verdict}]
                        value: {string_match: {exact: unauthenticated}}
                - filter: {response_flag_filter: {flags: [RL]}}
                  body_format_override: *json

    - applyTo: VIRTUAL_HOST
      match: {context: GATEWAY}
      patch:
        operation: MERGE
        value:
          rate_limits:
            # Behind a load balancer, set Istio's numTrustedProxies, or this is the balancer's address.
            - actions: [{remote_address: {}}]
