# docker compose up -d
# The Collector takes more files: COLLECTOR_ARGS=--config=collector-tail-sampling.yaml docker compose up -d
name: spanledger

services:
  collector:
    image: otel/opentelemetry-collector-contrib:0.165.0
    working_dir: /config
    command: --config=collector.yaml ${COLLECTOR_ARGS:-}
    environment:
      LISTEN_HOST: 0.0.0.0 # Inside the container. `ports` decides who can reach it.
    volumes: [".:/config:ro", "${ARCHIVE_DIR:-archive}:/archive"] # for collector-archive.yaml
    ports: ["127.0.0.1:4317:4317", "127.0.0.1:4318:4318"]
    depends_on: [jaeger]

  jaeger:
    image: jaegertracing/jaeger:2.12.0
    working_dir: /config
    command: --config=jaeger.yaml
    environment:
      LISTEN_HOST: 0.0.0.0
    volumes: [".:/config:ro"]
    ports: ["127.0.0.1:16686:16686"]

  prometheus:
    image: prom/prometheus:v3.16.0
    command:
      - --config.file=/config/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --web.external-url=http://localhost:9090
      - --web.user-assets=/docs # serves the runbook that the alerts link to
    volumes: [".:/config:ro", "../docs:/docs:ro", "prometheus:/prometheus"]
    ports: ["127.0.0.1:9090:9090"]

  alertmanager:
    image: prom/alertmanager:v0.35.0
    command:
      - --config.file=/config/alertmanager.yaml
      - --storage.path=/alertmanager
      - --web.external-url=http://localhost:9093
      - --cluster.listen-address=
    volumes: [".:/config:ro", "alertmanager:/alertmanager"]
    ports: ["127.0.0.1:9093:9093"]
    extra_hosts: ["host.docker.internal:host-gateway"]

volumes:
  archive:
  prometheus:
  alertmanager:
