# Keeps every model call on disk, for `spanledger report` and `spanledger reconcile`:
#   --config=collector.yaml --config=collector-archive.yaml
# It has a pipeline of its own, so the Collector's sampling takes nothing from it.

processors:
  # Beside the calls it keeps the turns, tools and spans of the app's above them, which say who pays and for what.
  filter/only_spend:
    trace_conditions:
      - span.attributes["spanledger.kind"] == nil
        and span.attributes["spanledger.total.model_calls"] == nil
        and span.attributes["gen_ai.usage.input_tokens"] == nil
        and span.attributes["gen_ai.usage.prompt_tokens"] == nil
        and span.attributes["llm.token_count.prompt"] == nil
      - spanevent.name != ""

  # Prompts and replies, if the app exports them, are not for keeping a year.
  transform/without_content:
    error_mode: ignore
    trace_statements:
      - delete_matching_keys(span.attributes, "^gen_ai\\.(input|output|prompt|completion|system_instructions)")
      - delete_matching_keys(span.attributes, "^gen_ai\\.tool\\.(definitions|call\\.arguments|call\\.result)")
      - delete_matching_keys(span.attributes, "^(input\\.value|output\\.value|llm\\.(input|output)_messages|llm\\.prompts)")

exporters:
  file/archive:
    path: ${env:ARCHIVE_DIR:-/archive}/spans.jsonl
    create_directory: true
    rotation:
      max_megabytes: 100
      max_days: 400
      max_backups: 0 # No limit. The default would delete all but the newest 100 files.

service:
  pipelines:
    traces/archive:
      receivers: [otlp]
      processors: [memory_limiter, filter/only_spend, transform/without_content, batch]
      exporters: [file/archive]
