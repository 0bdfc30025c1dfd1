# Name this in your Gateway's spec.infrastructure.parametersRef, or merge it into the EnvoyProxy that is there.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyProxy
metadata:
  name: weir
spec:
  dynamicModules:
    - name: weir
      source: {type: Local, local: {path: /opt/weir/libweir_envoy.so}}
      doNotClose: true
  provider:
    type: Kubernetes
    kubernetes:
      envoyDeployment:
        container:
          env:
            - {name: WEIR_RULES, value: /etc/weir}
            - {name: WEIR_HTTP, value: "[::]:8080"}
            - {name: WEIR_REDIS, value: "redis://redis:6379"}
            - {name: WEIR_REDIS_PASSWORD_FILE, value: /etc/weir-redis/password}
            - {name: WEIR_STORE_TIMEOUT, value: 50ms}
            - {name: WEIR_LOG_FORMAT, value: json}
            # 51 MB for keys, which count against Envoy's memory.
            - {name: WEIR_MAX_COUNTERS, value: "200000"}
          # Whole folders, because Kubernetes never updates a file mounted on its own.
          volumeMounts:
            - {name: weir-module, mountPath: /opt/weir, readOnly: true}
            - {name: weir-rules, mountPath: /etc/weir, readOnly: true}
            - {name: weir-redis, mountPath: /etc/weir-redis, readOnly: true}
        pod:
          volumes:
            # None is published: build the `module` stage of deploy/Dockerfile.
            - {name: weir-module, image: {reference: weir-module}}
            - {name: weir-rules, configMap: {name: weir-rules}}
            # In the proxies' namespace, as the rules are.
            - {name: weir-redis, secret: {secretName: weir-redis}}
