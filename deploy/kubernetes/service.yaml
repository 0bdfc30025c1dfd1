apiVersion: v1
kind: Service
metadata:
  name: app
spec:
  selector: {app.kubernetes.io/name: app}
  ports:
    - {name: http, port: 80, targetPort: 10000}
