global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - rules.yaml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]

scrape_configs:
  - job_name: apps
    # `job` and `instance` then name the app and its worker, and not the Collector.
    honor_labels: true
    static_configs:
      - targets: ["collector:8889"]

  - job_name: collector
    static_configs:
      - targets: ["collector:8888"]
