# The least that an app needs. envoy/envoy.yaml adds limits by path, plan, cost and concurrency.
# Needs Envoy 1.36 or later.

# A flood gets 503 before it takes Envoy past its memory limit, which is in deployment.yaml.
overload_manager:
  refresh_interval: 0.02s
  resource_monitors:
    - name: envoy.resource_monitors.fixed_heap
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.resource_monitors.fixed_heap.v3.FixedHeapConfig
        max_heap_size_bytes: 536870912
  actions:
    - name: envoy.overload_actions.shrink_heap
      triggers: [{name: envoy.resource_monitors.fixed_heap, threshold: {value: 0.5}}]
    - name: envoy.overload_actions.stop_accepting_requests
      triggers: [{name: envoy.resource_monitors.fixed_heap, threshold: {value: 0.6}}]

static_resources:
  listeners:
    - name: ingress
      # IPv4 and IPv6. On nodes whose kernel has no IPv6, write 0.0.0.0.
      address: {socket_address: {address: "::", ipv4_compat: true, port_value: 10000}}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: ingress
                use_remote_address: true
                # The number of proxies in front. With too few, all clients share a proxy's address.
                xff_num_trusted_hops: 0
                # What one client can make Envoy and Weir work on at once.
                max_request_headers_kb: 32
                http2_protocol_options: {max_concurrent_streams: 1024}
                # A CGI-style server takes x_user_id for x-user-id.
                common_http_protocol_options: {headers_with_underscores_action: DROP_HEADER}
                early_header_mutation_extensions:
                  - name: drop_client_claims
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.http.early_header_mutation.header_mutation.v3.HeaderMutation
                      mutations:
                        # PHP takes a dot for a dash.
                        - remove_on_match: {key_matcher: {safe_regex: {regex: 'x[.-]user[.-]id'}}}

                http_filters:
                  # Your authentication filter goes here, and sets x-user-id.
                  - name: envoy.filters.http.ratelimit
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
                      domain: api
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
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

                route_config:
                  virtual_hosts:
                    - name: app
                      domains: ["*"]
                      routes:
                        # The readiness probe must never get a 429.
                        - match: {path: /healthz}
                          route: {cluster: app}
                          typed_per_filter_config:
                            envoy.filters.http.ratelimit:
                              "@type": type.googleapis.com/envoy.config.route.v3.FilterConfig
                              disabled: true
                        - match: {prefix: /}
                          route: {cluster: app}
                          typed_per_filter_config:
                            envoy.filters.http.ratelimit:
                              "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute
                              rate_limits:
                                - actions: [{remote_address: {}}]
                                - actions: [{request_headers: {header_name: x-user-id, descriptor_key: user}}]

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

  clusters:
    - name: weir
      # The defaults, of 1,024 calls and 3 retries at once, would fail part of a burst.
      circuit_breakers:
        thresholds: [{max_requests: 100000, max_pending_requests: 100000, max_retries: 100000}]
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http2_protocol_options: {}}
      load_assignment:
        cluster_name: weir
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {pipe: {path: /run/weir/grpc.sock}}}

    - name: app
      load_assignment:
        cluster_name: app
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 3000}}}
