# For docker-compose.yml.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: weir
    # The name has one address for each replica.
    dns_sd_configs:
      - {names: [weir], type: A, port: 8080, refresh_interval: 5s}
