apiVersion: v1
kind: Service
metadata:
  {{- include "weir.metadata" . | nindent 2 }}
spec:
  # Headless, so that Envoy balances calls. One address would pin each connection to one replica.
  clusterIP: None
  selector:
    {{- include "weir.labels" . | nindent 4 }}
  ports:
    - {name: grpc, port: 8081}
    - {name: http, port: 8080}
