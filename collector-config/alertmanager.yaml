route:
  receiver: webhook
  group_by: [alertname, service_name, spanledger_budget_name]
  group_wait: 10s
  group_interval: 1m
  repeat_interval: 4h

receivers:
  - name: webhook
    webhook_configs:
      # Put your own address here. This one is port 5001 of the machine that runs Docker.
      - url: http://host.docker.internal:5001/alerts
        send_resolved: true
