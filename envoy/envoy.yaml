# Envoy in front of an app, asking Weir about every request. The rules are in config/api.yaml.
#
#   envoy -c envoy/envoy.yaml      clients on :10000, Weir on :8081, the app on :3000
#
# x-user-id and x-plan come from your authentication filter: docs/envoy.md has one for JWTs. A
# client's own are dropped, except that curl on this machine may name a user, to try the limits.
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
                # A CGI-style server takes x_plan for x-plan.
                common_http_protocol_options: {headers_with_underscores_action: DROP_HEADER}
                early_header_mutation_extensions:
                  - name: drop_client_claims
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.http.early_header_mutation.header_mutation.v3.HeaderMutation
                      mutations:
                        - remove: x-plan
                        - remove: x-trial-user
                        # For trying it out. In production, delete this item.
                        - append:
                            header:
                              key: x-trial-user
                              value: >-
                                %CEL('x-user-id' in request.headers && !('x-forwarded-for' in request.headers)
                                && (source.address.startsWith('127.0.0.1:') || xds.node.id == 'compose')
                                ? request.headers['x-user-id'] : '')%
                        - remove: x-user-id
                        # PHP takes a dot for a dash, too.
                        - remove_on_match: {key_matcher: {safe_regex: {regex: 'x[.-](plan|user[.-]id)'}}}
                        - append: {header: {key: x-user-id, value: "%REQ(x-trial-user)%"}}
                        - remove: x-trial-user

                http_filters:
                  # Your authentication filter goes here, and sets x-user-id and x-plan.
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
                  - name: envoy.filters.http.header_to_metadata
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.header_to_metadata.v3.Config
                      response_rules:
                        - {header: x-tokens-used, on_header_present: {metadata_namespace: usage, key: tokens}}
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

                route_config:
                  virtual_hosts:
                    - name: app
                      domains: ["*"]
                      routes:
                        # Servers disagree on where /a/..;/b and /;a/b lead, so no limit could be sure to apply.
                        - match: {safe_regex: {regex: '\C*/(\.\.?(;|%3[bB])|(;|%3[bB])\C*/)\C*'}}
                          direct_response: {status: 400}
                        - match: {prefix: /}
                          route: {cluster: app}
                      # Each item is one descriptor. Envoy leaves it out if a header is missing.
                      # They stand here because a route's own `rate_limits` ignores `hits_addend`.
                      typed_per_filter_config:
                        envoy.filters.http.ratelimit:
                          "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute
                          rate_limits:
                            - actions:
                                - &user
                                  request_headers: {header_name: x-user-id, descriptor_key: user}
                            - actions:
                                - request_headers: {header_name: x-plan, descriptor_key: plan}
                                - *user
                            - actions:
                                - remote_address: {}
                            - actions:
                                # Unlike :path, this leaves out the query.
                                - &path
                                  extension:
                                    name: envoy.rate_limit_descriptors.expr
                                    typed_config:
                                      "@type": type.googleapis.com/envoy.extensions.rate_limit_descriptors.expr.v3.Descriptor
                                      descriptor_key: path
                                      text: request.url_path
                            - actions: [*path, *user]
                            - actions: [{remote_address: {}}, *path]

                            # With no user, or an empty one, count by address.
                            - actions:
                                - &anonymous
                                  header_value_match:
                                    descriptor_key: caller
                                    descriptor_value: anonymous
                                    headers:
                                      - &no_user
                                        name: x-user-id
                                        string_match: {exact: ""}
                                        treat_missing_header_as_empty: true
                                - remote_address: {}
                            - actions: [*anonymous, {remote_address: {}}, *path]
                            - actions:
                                - generic_key: {descriptor_key: service, descriptor_value: all}
                                - remote_address: {}

                            # /chat needs a user.
                            - actions:
                                - header_value_match:
                                    descriptor_key: identity
                                    descriptor_value: missing
                                    headers:
                                      - &chat {name: ":path", string_match: {prefix: /chat, ignore_case: true}}
                                      - *no_user
                                      - {name: ":method", string_match: {exact: OPTIONS}, invert_match: true}
                            # So does an OPTIONS request that is not a browser's CORS preflight.
                            - actions:
                                - header_value_match:
                                    descriptor_key: identity
                                    descriptor_value: missing
                                    headers:
                                      - *chat
                                      - *no_user
                                      - {name: ":method", string_match: {exact: OPTIONS}}
                                      - {name: access-control-request-method, present_match: false}

                            - actions:
                                - header_value_match: {descriptor_key: budget, descriptor_value: tokens, headers: [*chat]}
                                - *user

                            # When a request ends, give its slots back and settle what it reserved.
                            - apply_on_stream_done: true
                              actions:
                                - metadata:
                                    descriptor_key: lease
                                    metadata_key: {key: envoy.filters.http.ratelimit, path: [{key: lease}]}
                                - metadata: {descriptor_key: cost, metadata_key: {key: usage, path: [{key: tokens}]}, default_value: "-"}
                                - extension:
                                    name: envoy.rate_limit_descriptors.expr
                                    typed_config:
                                      "@type": type.googleapis.com/envoy.extensions.rate_limit_descriptors.expr.v3.Descriptor
                                      descriptor_key: status
                                      text: "has(response.code) ? response.code : 0"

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

  # A name that ends in .localhost is this machine. docker-compose.yml points these at containers.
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
