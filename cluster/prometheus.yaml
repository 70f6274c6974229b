# On the head's machine: prometheus --config.file=cluster/prometheus.yaml --web.listen-address=127.0.0.1:9090
# Ray writes the service discovery file. Make credentials_file a symbolic link to the token in ~/.ray.
global:
  scrape_interval: 10s
scrape_configs:
  - job_name: ray
    file_sd_configs: [{ files: [/tmp/ray/prom_metrics_service_discovery.json] }]
    authorization: { credentials_file: /etc/ray/auth_token }
