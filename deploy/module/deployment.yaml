apiVersion: apps/v1
kind: Deployment
metadata:
  name: app
spec:
  template:
    spec:
      initContainers:
        - {name: weir, $patch: delete}
        - name: envoy
          env:
            - {name: ENVOY_DYNAMIC_MODULES_SEARCH_PATH, value: /opt/weir}
            - {name: WEIR_RULES, value: /etc/weir}
            - {name: WEIR_HTTP, value: "[::]:8080"}
            - {name: WEIR_REDIS, value: "redis://redis:6379"}
            - {name: WEIR_REDIS_PASSWORD_FILE, value: /etc/weir-redis/password}
            - {name: WEIR_LOG_FORMAT, value: json}
            # 51 MB for keys, which count against Envoy's memory limit.
            - {name: WEIR_MAX_COUNTERS, value: "200000"}
          ports:
            - {name: metrics, containerPort: 8080}
          resources:
            requests: {memory: 96Mi}
          # Whole folders, because Kubernetes never updates a file mounted on its own.
          volumeMounts:
            - {name: module, mountPath: /opt/weir, readOnly: true}
            - {name: rules, mountPath: /etc/weir, readOnly: true}
            - {name: redis, mountPath: /etc/weir-redis, readOnly: true}
            - {mountPath: /run/weir, $patch: delete}
      volumes:
        # None is published: build the `module` stage of deploy/Dockerfile.
        - {name: module, image: {reference: weir-module}}
        - {name: socket, $patch: delete}
