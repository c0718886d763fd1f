"""Reads traces that are not OTLP JSON lines, and converts each span to an `otlp.ExportRequest`.

`documents.py` walks any JSON documents with `json_cursor.py`, and knows the wrappers that Jaeger and Tempo put around
spans. `jaeger.py` and `console.py` convert the two formats whose spans are not OTLP's, with the help of `building.py`.
`problems.py` counts what had to be skipped.
"""
