apiVersion: apps/v1
kind: Deployment
metadata:
  name: app
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: app}
  template:
    metadata:
      labels: {app.kubernetes.io/name: app}
    spec:
      automountServiceAccountToken: false
      # Weir reads its settings from the environment, so keep Services' variables out of it.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        runAsGroup: 65534
        seccompProfile: {type: RuntimeDefault}

      # Sidecars start in this order and stop in reverse, so Weir is there whenever Envoy is.
      initContainers:
        - name: weir
          image: weir # None is published: build deploy/Dockerfile.
          restartPolicy: Always
          env:
            - {name: WEIR_GRPC, value: "unix:/run/weir/grpc.sock"}
            - {name: WEIR_REDIS, value: "redis://redis:6379"}
            - {name: WEIR_REDIS_PASSWORD_FILE, value: /etc/weir-redis/password}
            - {name: WEIR_LOG_FORMAT, value: json}
            # The default goes by the node's cores, and one worker outruns one pod's Envoy.
            - {name: WEIR_WORKERS, value: "1"}
            # 51 MB for keys and 32 MiB for connections and calls, which fit the memory limit.
            - {name: WEIR_MAX_COUNTERS, value: "200000"}
            - {name: WEIR_BUFFER_BUDGET, value: "32"}
            # Envoy has stopped by then, so there is nobody to wait for.
            - {name: WEIR_DRAIN_DELAY, value: 0s}
          ports:
            - {name: metrics, containerPort: 8080}
          startupProbe:
            httpGet: {path: /ready, port: metrics}
            periodSeconds: 1
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /healthcheck, port: metrics}
          # No CPU limit: a throttled Weir holds up every request.
          resources:
            requests: {cpu: 100m, memory: 32Mi}
            limits: {memory: 128Mi}
          securityContext: &restricted
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # Whole folders, because Kubernetes never updates a file mounted on its own.
          volumeMounts:
            - {name: rules, mountPath: /etc/weir, readOnly: true}
            - {name: redis, mountPath: /etc/weir-redis, readOnly: true}
            - {name: socket, mountPath: /run/weir}

        - name: envoy
          image: envoyproxy/envoy:distroless-v1.40.2
          restartPolicy: Always
          args: [--config-path, /etc/envoy/envoy.yaml, --concurrency, "2", --disable-hot-restart]
          ports:
            - {name: http, containerPort: 10000}
          # Through Envoy to the app, so it vouches for both.
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
          resources:
            requests: {cpu: 250m, memory: 64Mi}
            limits: {memory: 512Mi}
          securityContext: *restricted
          volumeMounts:
            - {name: envoy, mountPath: /etc/envoy, readOnly: true}
            - {name: socket, mountPath: /run/weir, readOnly: true}

      containers:
        # A stand-in for your app. It listens on loopback, so the only way in is through Envoy.
        - name: app
          image: hashicorp/http-echo:1.0
          args: ["-listen=127.0.0.1:3000", "-text=hello"]
          # Requests still arrive until every node has heard that the pod is going.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          resources:
            requests: {cpu: 10m, memory: 16Mi}
          securityContext: *restricted

      volumes:
        - {name: rules, configMap: {name: weir-rules}}
        - {name: envoy, configMap: {name: envoy}}
        - {name: redis, secret: {secretName: weir-redis}}
        - {name: socket, emptyDir: {}}
