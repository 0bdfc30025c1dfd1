# For docker-compose.yml.
apiVersion: 1
providers:
  - name: weir
    type: file
    options: {path: /etc/dashboards}
