# Envoy in front of an app, with Weir as its authorizer. The keys and limits are in config/edge.yaml.
#
#   envoy -c envoy/ext_authz.yaml      clients on :10000, Weir on :8081, the app on :3000
#
# The app gets x-weir-account and x-weir-plan, and never the API key.
#
# Needs Envoy 1.36 or later.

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
                use_remote_address: true
                # For a proxy on loopback, Envoy would append this machine's own address and so hide
                # the client from Weir. The routes append the peer for the app instead.
                skip_xff_append: true
                # So that the app reads a path as Weir does.
                normalize_path: true
                merge_slashes: true
                path_with_escaped_slashes_action: UNESCAPE_AND_REDIRECT
                # What one client can make Envoy and Weir work on at once.
                max_request_headers_kb: 32
                http2_protocol_options: {max_concurrent_streams: 1024}
                # A CGI-style server takes x_weir_plan for x-weir-plan.
                common_http_protocol_options: {headers_with_underscores_action: DROP_HEADER}
                # Weir replaces these, but not if it is down and requests pass.
                early_header_mutation_extensions:
                  - name: drop_client_claims
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.http.early_header_mutation.header_mutation.v3.HeaderMutation
                      mutations:
                        - remove: x-weir-account
                        - remove: x-weir-plan
                http_filters:
                  # For JWTs, jwt_authn goes here, with `payload_in_metadata: jwt`.
                  - name: envoy.filters.http.ext_authz
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_authz.v3.ExtAuthz
                      transport_api_version: V3
                      grpc_service:
                        envoy_grpc: {cluster_name: weir}
                        # Long, because its clock runs while Envoy itself works through a burst. A slow
                        # Redis costs only weir-store-timeout.
                        timeout: 5s
                        initial_metadata: [{key: weir-store-timeout, value: 50ms}]
                        # Only where the call never reached Weir, so nothing is charged twice.
                        retry_policy:
                          retry_on: connect-failure,refused-stream
                          num_retries: 2
                          # Envoy also takes max_interval as each try's timeout, so keep it long.
                          retry_back_off: {base_interval: 0.001s, max_interval: 60s}
                      # If Weir itself cannot be asked, requests get 503. With true, they pass with no key.
                      failure_mode_allow: false
                      status_on_error: {code: ServiceUnavailable}
                      metadata_context_namespaces: [envoy.filters.http.jwt_authn]
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
                local_reply_config:
                  mappers:
                    # Weir could not be asked.
                    - filter:
                        and_filter:
                          filters:
                            - response_flag_filter: {flags: [UAEX]}
                            - status_code_filter: {comparison: {op: EQ, value: {default_value: 503, runtime_key: unused}}}
                      headers_to_add: [{header: {key: retry-after, value: "1"}, append_action: ADD_IF_ABSENT}]
                route_config:
                  request_headers_to_add:
                    - header: {key: x-forwarded-for, value: "%DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT%"}
                  virtual_hosts:
                    - name: app
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}
                          route: {cluster: app}

  # A name that ends in .localhost is this machine.
  clusters:
    - name: weir
      type: STRICT_DNS
      dns_lookup_family: V4_ONLY
      # The defaults, of 1,024 calls and 3 retries at once, would fail part of a burst.
      circuit_breakers:
        thresholds: [{max_requests: 100000, max_pending_requests: 100000, max_retries: 100000}]
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http2_protocol_options: {}}
      # A replica that is stopping says so three seconds ahead, and this takes it out in time.
      health_checks:
        - {grpc_health_check: {}, timeout: 1s, interval: 1s, no_traffic_interval: 1s, unhealthy_threshold: 1, healthy_threshold: 1}
      load_assignment:
        cluster_name: weir
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: weir.localhost, port_value: 8081}}}

    - name: app
      type: STRICT_DNS
      dns_lookup_family: V4_ONLY
      load_assignment:
        cluster_name: app
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: app.localhost, port_value: 3000}}}
