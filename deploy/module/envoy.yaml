# Needs Envoy 1.38 or later.

# A flood gets 503 before it takes Envoy past its memory limit, which is in ../kubernetes/deployment.yaml.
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
                # What one client can make Envoy work on at once.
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
                  - name: weir
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.dynamic_modules.v3.DynamicModuleFilter
                      dynamic_module_config: {name: weir_envoy, do_not_close: true}
                      filter_name: weir
                      filter_config:
                        "@type": type.googleapis.com/google.protobuf.Struct
                        value: {account_header: x-user-id, store_timeout: 50ms}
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
                            weir:
                              "@type": type.googleapis.com/envoy.config.route.v3.FilterConfig
                              disabled: true
                        - match: {prefix: /}
                          route: {cluster: app}

  clusters:
    - name: app
      load_assignment:
        cluster_name: app
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 3000}}}
