# Envoy in front of an app, with Weir inside it as a dynamic module. The keys and limits are in
# config/edge.yaml.
#
#   cargo build --release -p weir-envoy
#   ENVOY_DYNAMIC_MODULES_SEARCH_PATH=target/release envoy -c envoy/module.yaml
#
# Clients are on :10000 and the app on :3000. It gets x-weir-account and x-weir-plan, and never the API key.
#
# Needs Envoy 1.38 or later.

static_resources:
  listeners:
    - name: ingress
      address: {socket_address: {address: 0.0.0.0, port_value: 10000}}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: ingress
                # The client is the TCP peer, whatever X-Forwarded-For says.
                use_remote_address: true
                # For a proxy on loopback, Envoy would append this machine's own address and so hide
                # the client from Weir. The routes append the peer for the app instead.
                skip_xff_append: true
                # So that the app reads a path as Weir does.
                normalize_path: true
                merge_slashes: true
                path_with_escaped_slashes_action: UNESCAPE_AND_REDIRECT
                # What one client can make Envoy work on at once.
                max_request_headers_kb: 32
                http2_protocol_options: {max_concurrent_streams: 1024}
                # A CGI-style server takes x_weir_plan for x-weir-plan.
                common_http_protocol_options: {headers_with_underscores_action: DROP_HEADER}
                # Weir believes these, so only your authentication filter may set them.
                early_header_mutation_extensions:
                  - name: drop_client_claims
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.http.early_header_mutation.header_mutation.v3.HeaderMutation
                      mutations:
                        - remove: x-weir-account
                        - remove: x-weir-plan
                http_filters:
                  # For JWTs, jwt_authn goes here, with `claim_to_headers` for x-weir-account and x-weir-plan.
                  - name: weir
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.dynamic_modules.v3.DynamicModuleFilter
                      dynamic_module_config: {name: weir_envoy, do_not_close: true}
                      filter_name: weir
                      filter_config:
                        "@type": type.googleapis.com/google.protobuf.Struct
                        # Any flag of `weir serve` may stand here, or in its variable: WEIR_RULES and
                        # WEIR_REDIS, for instance.
                        value:
                          domain: edge
                          account_header: x-weir-account
                          plan_header: x-weir-plan
                          # The app's word on what a request cost, for limits with `reserve`.
                          settle_header: x-tokens-used
                          store_timeout: 50ms
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
                route_config:
                  request_headers_to_add:
                    - header: {key: x-forwarded-for, value: "%DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT%"}
                  virtual_hosts:
                    - name: app
                      domains: ["*"]
                      routes:
                        # A route may have its own `domain`, `context` and `cost`.
                        - match: {prefix: /search, case_sensitive: false}
                          route: {cluster: app}
                          typed_per_filter_config:
                            weir:
                              "@type": type.googleapis.com/envoy.extensions.filters.http.dynamic_modules.v3.DynamicModuleFilterPerRoute
                              dynamic_module_config: {name: weir_envoy, do_not_close: true}
                              filter_name: weir
                              filter_config: {"@type": type.googleapis.com/google.protobuf.Struct, value: {cost: 5}}
                        - match: {prefix: /}
                          route: {cluster: app}

  # A name that ends in .localhost is this machine.
  clusters:
    - name: app
      type: STRICT_DNS
      dns_lookup_family: V4_ONLY
      load_assignment:
        cluster_name: app
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: app.localhost, port_value: 3000}}}
