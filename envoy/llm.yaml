# A budget of tokens for each tenant and model, in front of an app or provider that knows nothing of
# limits. It serves OpenAI chat, OpenAI Responses and Anthropic messages. The budgets are in config/llm.yaml.
#
#   envoy -c envoy/llm.yaml      clients on :10000, Weir on :8081, the provider on :3000
#
# A call reserves the most that it can cost, and is settled at its true cost.
# x-tenant-id comes from your authentication filter, except that curl on this machine may name one.
#
# Needs Envoy 1.38 or later.

static_resources:
  listeners:
    - name: ingress
      address: {socket_address: {address: 0.0.0.0, port_value: 10000}}
      # The largest request, and the largest reply that is not streamed.
      per_connection_buffer_limit_bytes: 33554432
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: ingress
                # The client is the TCP peer, whatever X-Forwarded-For says. Behind a load
                # balancer, set xff_num_trusted_hops to the number of proxies in front.
                use_remote_address: true
                normalize_path: true
                merge_slashes: true
                path_with_escaped_slashes_action: UNESCAPE_AND_REDIRECT
                # What one client can make Envoy and Weir work on at once.
                max_request_headers_kb: 32
                http2_protocol_options: {max_concurrent_streams: 1024}
                # A CGI-style server takes x_tenant_id for x-tenant-id.
                common_http_protocol_options: {headers_with_underscores_action: DROP_HEADER}
                # A model may think for a long time before its first byte.
                stream_idle_timeout: 900s
                early_header_mutation_extensions:
                  - name: drop_client_claims
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.http.early_header_mutation.header_mutation.v3.HeaderMutation
                      mutations:
                        - remove: x-trial-tenant
                        # For trying it out. In production, delete this item.
                        - append:
                            header:
                              key: x-trial-tenant
                              value: >-
                                %CEL('x-tenant-id' in request.headers && !('x-forwarded-for' in request.headers)
                                && source.address.startsWith('127.0.0.1:')
                                ? request.headers['x-tenant-id'] : '')%
                        - remove: x-tenant-id
                        # PHP takes a dot for a dash, too.
                        - remove_on_match: {key_matcher: {safe_regex: {regex: 'x[.-]tenant[.-]id'}}}
                        - append: {header: {key: x-tenant-id, value: "%REQ(x-trial-tenant)%"}}
                        - remove: x-trial-tenant

                http_filters:
                  # Your authentication filter goes here, and sets x-tenant-id.
                  - name: envoy.filters.http.json_to_metadata
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.json_to_metadata.v3.JsonToMetadata
                      request_rules:
                        allow_content_types_regex: {regex: '(?i)application/json *(;.*)?'}
                        rules:
                          - {selectors: [{key: model}], on_present: {metadata_namespace: request, key: model, type: STRING}}
                          - {selectors: [{key: max_tokens}], on_present: {metadata_namespace: request, key: max_tokens, type: STRING}}
                          - {selectors: [{key: max_completion_tokens}], on_present: {metadata_namespace: request, key: max_completion_tokens, type: STRING}}
                          - {selectors: [{key: max_output_tokens}], on_present: {metadata_namespace: request, key: max_output_tokens, type: STRING}}
                          - {selectors: [{key: "n"}], on_present: {metadata_namespace: request, key: choices, type: STRING}}
                  - name: envoy.filters.http.lua
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua
                      default_source_code:
                        inline_string: |
                          local OUTPUT_WEIGHT = 4
                          -- The most output, and the most choices, that any of your models gives.
                          local LONGEST_OUTPUT, MOST_CHOICES = 128000, 128
                          -- Each API obeys only its own fields.
                          local CAPS = {
                            ["/v1/chat/completions"] = {"max_completion_tokens", "max_tokens"},
                            ["/v1/responses"] = {"max_output_tokens"},
                            ["/v1/messages"] = {"max_tokens"},
                          }

                          -- The provider may make anything of a number that is not plainly one.
                          local function at_most(most, text)
                            local number = tonumber(text)
                            return number and number >= 1 and math.min(number, most) or most
                          end

                          function envoy_on_request(handle)
                            local caps = CAPS[handle:headers():get(":path"):match("^[^?]*")]
                            if not caps then return end
                            local body = handle:body()
                            local metadata = handle:streamInfo():dynamicMetadata()
                            local request = metadata:get("request") or {}
                            if not body or (request.model or "") == "" then
                              local message = "The body cannot be read as JSON, or has no model."
                              return handle:respond(
                                {[":status"] = "400", ["content-type"] = "application/json"},
                                '{"type":"error","error":{"type":"invalid_request_error","message":"' .. message .. '"}}')
                            end
                            local cap = nil
                            for _, field in ipairs(caps) do
                              if request[field] then cap = math.max(cap or 0, at_most(LONGEST_OUTPUT, request[field])) end
                            end
                            local output = (cap or LONGEST_OUTPUT) * at_most(MOST_CHOICES, request.choices or 1)
                            -- No token is shorter than a byte.
                            metadata:set("request", "reserve", math.ceil(body:length() + OUTPUT_WEIGHT * output))
                            -- The usage could not be read from a compressed reply.
                            handle:headers():replace("accept-encoding", "identity")
                          end

                          -- The client may hang up at any moment, so until the counts are final, the cost is no less than the reservation.
                          local function note_cost(handle, has_ended)
                            local metadata = handle:streamInfo():dynamicMetadata()
                            local usage, request = metadata:get("usage"), metadata:get("request")
                            if not usage or not request then return end
                            local input = (usage.input or 0) + (usage.cache_read or 0) + (usage.cache_write or 0)
                            local cost = input + OUTPUT_WEIGHT * (usage.output or 0)
                            local is_final = usage.input and usage.output and (has_ended or usage.is_final)
                            metadata:set("usage", "cost", tostring(is_final and cost or math.max(cost, request.reserve)))
                          end

                          function envoy_on_response(handle)
                            local tail = ""
                            for chunk in handle:bodyChunks() do
                              -- OpenAI's client hangs up at this line, before the reply has ended.
                              local size = math.min(chunk:length(), 32)
                              tail = (tail .. chunk:getBytes(chunk:length() - size, size)):sub(-32)
                              note_cost(handle, tail:find("\ndata: ?%[DONE%]"))
                            end
                            note_cost(handle, true)
                          end
                  - name: envoy.filters.http.ratelimit
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
                      domain: llm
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
                  # A reply meets these two before the script.
                  - name: usage_of_a_whole_reply
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.json_to_metadata.v3.JsonToMetadata
                      response_rules:
                        allow_content_types_regex: {regex: '(?i)application/json *(;.*)?'}
                        rules:
                          - &prompt {selectors: [{key: usage}, {key: prompt_tokens}], on_present: {metadata_namespace: usage, key: input, type: NUMBER}}
                          - &completion {selectors: [{key: usage}, {key: completion_tokens}], on_present: {metadata_namespace: usage, key: output, type: NUMBER}}
                          - &input {selectors: [{key: usage}, {key: input_tokens}], on_present: {metadata_namespace: usage, key: input, type: NUMBER}}
                          - &output {selectors: [{key: usage}, {key: output_tokens}], on_present: {metadata_namespace: usage, key: output, type: NUMBER}}
                          - &cache_read {selectors: [{key: usage}, {key: cache_read_input_tokens}], on_present: {metadata_namespace: usage, key: cache_read, type: NUMBER}}
                          - &cache_write {selectors: [{key: usage}, {key: cache_creation_input_tokens}], on_present: {metadata_namespace: usage, key: cache_write, type: NUMBER}}
                  - name: usage_of_a_stream
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.sse_to_metadata.v3.SseToMetadata
                      response_rules:
                        # The last event of the Responses API repeats the whole output.
                        max_event_size: 10485760
                        content_parser:
                          name: envoy.content_parsers.json
                          typed_config:
                            "@type": type.googleapis.com/envoy.extensions.content_parsers.json.v3.JsonContentParser
                            # The last match wins, which suits counts that are cumulative.
                            rules:
                              - rule: *prompt
                              - rule: *completion
                              - rule: *input
                              - rule: *output
                              - rule: *cache_read
                              - rule: *cache_write
                              - rule: {selectors: [{key: response}, {key: usage}, {key: input_tokens}], on_present: {metadata_namespace: usage, key: input, type: NUMBER}}
                              - rule: {selectors: [{key: response}, {key: usage}, {key: output_tokens}], on_present: {metadata_namespace: usage, key: output, type: NUMBER}}
                              - rule: {selectors: [{key: response}, {key: usage}, {key: output_tokens}], on_present: {metadata_namespace: usage, key: is_final}}
                              - rule: {selectors: [{key: delta}, {key: stop_reason}], on_present: {metadata_namespace: usage, key: is_final}}
                              # Not Anthropic's first count of output, which is only a start.
                              - rule: {selectors: [{key: message}, {key: usage}, {key: input_tokens}], on_present: {metadata_namespace: usage, key: input, type: NUMBER}}
                              - rule: {selectors: [{key: message}, {key: usage}, {key: cache_read_input_tokens}], on_present: {metadata_namespace: usage, key: cache_read, type: NUMBER}}
                              - rule: {selectors: [{key: message}, {key: usage}, {key: cache_creation_input_tokens}], on_present: {metadata_namespace: usage, key: cache_write, type: NUMBER}}
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

                route_config:
                  virtual_hosts:
                    - name: provider
                      domains: ["*"]
                      routes:
                        # Any other path gets 404, since its tokens would not be counted.
                        - match:
                            safe_regex: {regex: /v1/(chat/completions|responses|messages)}
                            headers: [{name: ":method", string_match: {exact: POST}}]
                          # A timeout here would refund tokens that the provider still bills.
                          route: {cluster: app, timeout: 0s}
                      typed_per_filter_config:
                        envoy.filters.http.ratelimit:
                          "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute
                          rate_limits:
                            # Were there no number, Envoy would drop the descriptor, and the call would be free.
                            - hits_addend: &reserve
                                format: >-
                                  %CEL('request' in metadata.filter_metadata && 'reserve' in metadata.filter_metadata.request
                                  ? int(metadata.filter_metadata.request.reserve) : 1000000000)%
                              actions:
                                - &tenant
                                  request_headers: {header_name: x-tenant-id, descriptor_key: tenant}
                            - hits_addend: *reserve
                              actions:
                                - *tenant
                                - metadata: {descriptor_key: model, metadata_key: {key: request, path: [{key: model}]}}
                            - actions:
                                - header_value_match:
                                    descriptor_key: identity
                                    descriptor_value: missing
                                    headers: [{name: x-tenant-id, string_match: {exact: ""}, treat_missing_header_as_empty: true}]

                            # With no cost, the reservation stands.
                            - apply_on_stream_done: true
                              actions:
                                - metadata:
                                    descriptor_key: lease
                                    metadata_key: {key: envoy.filters.http.ratelimit, path: [{key: lease}]}
                                - metadata: {descriptor_key: cost, metadata_key: {key: usage, path: [{key: cost}]}, default_value: "-"}
                                - extension:
                                    name: envoy.rate_limit_descriptors.expr
                                    typed_config:
                                      "@type": type.googleapis.com/envoy.extensions.rate_limit_descriptors.expr.v3.Descriptor
                                      descriptor_key: status
                                      # These two errors are Envoy's own, and the provider still bills the call.
                                      text: >-
                                        has(response.code) && !(has(response.code_details)
                                        && response.code_details in ['response_payload_too_large', 'stream_idle_timeout'])
                                        ? response.code : 0

                # In the shape that OpenAI's and Anthropic's clients parse.
                local_reply_config:
                  mappers:
                    - filter: {response_flag_filter: {flags: [RLSE]}}
                      headers_to_add: [{header: {key: retry-after, value: "1"}}]
                      body_format_override:
                        json_format: {type: error, error: {type: api_error, message: "Service temporarily unavailable."}}
                    - status_code: 503
                      filter:
                        metadata_filter:
                          match_if_key_not_found: false
                          matcher: {filter: envoy.filters.http.ratelimit, path: [{key: verdict}], value: {string_match: {exact: unavailable}}}
                      body_format_override:
                        json_format: {type: error, error: {type: api_error, message: "Service temporarily unavailable."}}
                    - status_code: 401
                      filter:
                        metadata_filter:
                          match_if_key_not_found: false
                          matcher: {filter: envoy.filters.http.ratelimit, path: [{key: verdict}], value: {string_match: {exact: unauthenticated}}}
                      body_format_override:
                        json_format: {type: error, error: {type: authentication_error, message: "Authentication required."}}
                    - status_code: 429
                      filter:
                        metadata_filter:
                          match_if_key_not_found: false
                          matcher: {filter: envoy.filters.http.ratelimit, path: [{key: verdict}], value: {string_match: {exact: too_large}}}
                      headers_to_add: [{header: {key: x-should-retry, value: "false"}}]
                      body_format_override:
                        json_format: {type: error, error: {type: rate_limit_error, code: request_too_large, message: "This request may cost more than the whole budget. Lower its cap on output."}}
                    - filter: {response_flag_filter: {flags: [RL]}}
                      body_format_override:
                        json_format: {type: error, error: {type: rate_limit_error, code: rate_limit_exceeded, message: "The budget of tokens is spent."}}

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
