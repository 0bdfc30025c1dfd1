# Envoy, two Weir replicas, Redis, and an app that knows nothing of limits.
#
#   docker compose up
#   curl -i -H 'x-user-id: ada' localhost:10000/login    the sixth in a minute gets 429
#   docker compose --profile monitoring up               adds the dashboard, on localhost:3000
#
# Edit config/api.yaml while it runs, and the limits change.

services:
  envoy:
    image: envoyproxy/envoy:distroless-v1.40.2
    command:
      - --config-path
      - /etc/envoy/envoy.yaml
      - --log-level
      - warn
      # With this name, any client may choose its x-user-id. So the port is published on loopback only.
      - --service-node
      - compose
      # Envoy's own resolver takes any *.localhost for loopback. This one asks Docker.
      - --config-yaml
      - |
        typed_dns_resolver_config:
          name: envoy.network.dns_resolver.getaddrinfo
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.network.dns_resolver.getaddrinfo.v3.GetAddrInfoDnsResolverConfig
    volumes: ["./envoy:/etc/envoy:ro"]
    ports: ["127.0.0.1:${ENVOY_PORT:-10000}:10000"]
    # Envoy answers 503 while it has no Weir to ask.
    depends_on:
      weir: {condition: service_healthy}
      app: {condition: service_started}

  weir:
    build: {context: ., dockerfile: deploy/Dockerfile}
    deploy: {replicas: 2}
    environment:
      WEIR_REDIS: redis://redis
    # The folder, since a mounted file goes stale when an editor replaces it.
    volumes: ["./config:/etc/weir:ro"]
    networks:
      default: {aliases: [weir.localhost]}
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # Weir's drain takes three seconds, and fifteen at worst.
    stop_grace_period: 20s
    depends_on:
      redis: {condition: service_healthy}

  redis:
    image: redis:8-alpine
    # A counter that is evicted, or lost in a restart, is a fresh allowance.
    command: redis-server --maxmemory 256mb --maxmemory-policy noeviction --appendonly yes
    volumes: ["redis:/data"]
    healthcheck: {test: [CMD, redis-cli, -e, ping], interval: 2s}

  app:
    image: python:3.13-alpine
    command: python /app.py
    volumes: ["./deploy/demo_app.py:/app.py:ro"]
    networks:
      default: {aliases: [app.localhost]}
    user: nobody
    # As process 1, Python would ignore SIGTERM.
    stop_signal: SIGKILL

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    volumes: ["./deploy/monitoring:/etc/prometheus:ro"]
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dashboards/weir.json
    volumes:
      - ./deploy/monitoring/dashboard.json:/etc/dashboards/weir.json:ro
      - ./deploy/monitoring/grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/weir.yaml:ro
      - ./deploy/monitoring/grafana/datasources.yaml:/etc/grafana/provisioning/datasources/weir.yaml:ro
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    depends_on: [prometheus]

volumes:
  redis:
