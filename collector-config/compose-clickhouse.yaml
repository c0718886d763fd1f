# Adds ClickHouse, and the Collector's pipeline to it:
#   CLICKHOUSE_PASSWORD=... docker compose -f compose.yaml -f compose-clickhouse.yaml up -d

services:
  collector:
    command: --config=collector.yaml --config=collector-clickhouse.yaml ${COLLECTOR_ARGS:-}
    environment:
      CLICKHOUSE_PASSWORD: &password ${CLICKHOUSE_PASSWORD:?Choose a password for ClickHouse}
    volumes: ["queue:/queue"]
    depends_on:
      queue-owner:
        condition: service_completed_successfully

  # A new volume belongs to root, and the Collector's image runs as user 10001.
  queue-owner:
    image: &image clickhouse/clickhouse-server:26.11.2.4
    entrypoint: [chown, "10001:10001", /queue]
    volumes: ["queue:/queue"]
    network_mode: none

  clickhouse:
    image: *image
    environment:
      CLICKHOUSE_USER: spanledger
      CLICKHOUSE_PASSWORD: *password
      CLICKHOUSE_ALWAYS_RUN_INITDB_SCRIPTS: "1" # A restart then brings the views up to date.
    volumes:
      - clickhouse:/var/lib/clickhouse
      - ./clickhouse-1-tables.sql:/docker-entrypoint-initdb.d/1.sql:ro
      - ./clickhouse-2-spans.sql:/docker-entrypoint-initdb.d/2.sql:ro
      - ./clickhouse-3-spend.sql:/docker-entrypoint-initdb.d/3.sql:ro
    configs:
      - source: no-crash-reports
        target: /etc/clickhouse-server/config.d/no-crash-reports.xml
    ports: ["127.0.0.1:8123:8123"]
    ulimits:
      nofile: 262144

configs:
  no-crash-reports:
    content: <clickhouse><send_crash_reports><enabled>false</enabled></send_crash_reports></clickhouse>

volumes:
  clickhouse:
  queue:
