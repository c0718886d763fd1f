# Jaeger 2 with its traces in memory: they are gone when it stops.

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:LISTEN_HOST:-127.0.0.1}:14317

exporters:
  jaeger_storage_exporter:
    trace_storage: traces

extensions:
  jaeger_storage:
    backends:
      traces:
        memory:
          max_traces: 100000
  jaeger_query:
    storage:
      traces: traces
    ui:
      # Lists a span's status and spend before its other tags. The path is from the working directory.
      config_file: jaeger-ui.json
    http:
      endpoint: ${env:LISTEN_HOST:-127.0.0.1}:16686
    grpc:
      endpoint: ${env:LISTEN_HOST:-127.0.0.1}:16685

service:
  extensions: [jaeger_storage, jaeger_query]
  pipelines:
    traces:
      receivers: [otlp]
      exporters: [jaeger_storage_exporter]
  telemetry:
    metrics:
      level: none
