# Limits on failed logins, in front of an app that knows nothing of them. The limits are in config/login.yaml.
#
#   envoy -c envoy/login.yaml      clients on :10000, Weir on :8081, the app on :3000
#
# A login is a POST of {"username": …} to /login. The app must answer 2xx only if it has succeeded.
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
                # The client is the TCP peer, whatever X-Forwarded-For says. Behind a load
                # balancer, set xff_num_trusted_hops to the number of proxies in front.
                use_remote_address: true
                # So that //login, /x/../login and /%6cogin are /login.
                normalize_path: true
                merge_slashes: true
                path_with_escaped_slashes_action: UNESCAPE_AND_REDIRECT
                # What one client can make Envoy and Weir work on at once.
                max_request_headers_kb: 32
                http2_protocol_options: {max_concurrent_streams: 1024}

                http_filters:
                  - name: envoy.filters.http.json_to_metadata
                    # Only for logins, since it holds the whole body.
                    disabled: true
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.json_to_metadata.v3.JsonToMetadata
                      request_rules:
                        allow_content_types_regex: {regex: '(?i)application/json *(;.*)?'}
                        rules:
                          - {selectors: [{key: username}], on_present: {metadata_namespace: login, key: username, type: STRING}}
                  - name: envoy.filters.http.ratelimit
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
                      domain: login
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
                          initial_metadata:
                            - {key: weir-store-timeout, value: 50ms}
                            # Costs are settled by lease, so no call is a report after the response.
                            - {key: weir-leases, value: "1"}
                            - {key: x-request-id, value: "%REQ(x-request-id):128%"}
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
                        # Whatever may be a spelling of /login. Weir's rules decide which are.
                        - match:
                            safe_regex: {regex: '(?i)\C*login\C*'}
                            headers: [{name: ":method", string_match: {safe_regex: {regex: GET|HEAD|OPTIONS}}, invert_match: true}]
                          route: {cluster: app}
                          typed_per_filter_config:
                            envoy.filters.http.json_to_metadata:
                              "@type": type.googleapis.com/envoy.config.route.v3.FilterConfig
                              config: {}
                            envoy.filters.http.ratelimit:
                              "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute
                              rate_limits:
                                - actions:
                                    - &path
                                      extension:
                                        name: envoy.rate_limit_descriptors.expr
                                        typed_config:
                                          "@type": type.googleapis.com/envoy.extensions.rate_limit_descriptors.expr.v3.Descriptor
                                          descriptor_key: path
                                          text: request.url_path
                                    - remote_address: {}
                                - actions:
                                    - *path
                                    - metadata:
                                        descriptor_key: username
                                        metadata_key: {key: login, path: [{key: username}]}
                                        default_value: (unreadable)
                                - apply_on_stream_done: true
                                  actions:
                                    - metadata:
                                        descriptor_key: lease
                                        metadata_key: {key: envoy.filters.http.ratelimit, path: [{key: lease}]}
                                    - extension:
                                        name: envoy.rate_limit_descriptors.expr
                                        typed_config:
                                          "@type": type.googleapis.com/envoy.extensions.rate_limit_descriptors.expr.v3.Descriptor
                                          descriptor_key: status
                                          text: "has(response.code) ? response.code : 0"
                        - match: {prefix: /}
                          route: {cluster: app}
                          # This set-up limits only logins.
                          typed_per_filter_config:
                            envoy.filters.http.ratelimit:
                              "@type": type.googleapis.com/envoy.config.route.v3.FilterConfig
                              disabled: true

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

  # A name that ends in .localhost is this machine.
  clusters:
    - name: weir
      type: STRICT_DNS
      dns_lookup_family: V4_ONLY
      connect_timeout: 1s
      # The defaults, of 1,024 calls and 3 retries at once, would fail part of a burst.
      circuit_breakers:
        thresholds: [{max_requests: 100000, max_pending_requests: 100000, max_retries: 100000}]
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http2_protocol_options: {}}
      # A replica that is stopping says so three seconds ahead, and this takes it out in time.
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
              - endpoint: {address: {socket_address: {address: weir.localhost, port_value: 8081}}}

    - name: app
      type: STRICT_DNS
      dns_lookup_family: V4_ONLY
      connect_timeout: 1s
      load_assignment:
        cluster_name: app
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: app.localhost, port_value: 3000}}}
