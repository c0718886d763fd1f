import pytest
from report_output import Reports

from spanledger._launch.shared_file import SharedFile
from spanledger._launch.trace_file import FileProcessor


@pytest.fixture
def reports(tmp_path, capsys):
    return Reports(tmp_path / "spans.jsonl", capsys)


@pytest.fixture
def traced(reports, traces, provider):
    """Reports on the spans that the test's own calls write."""
    traces.tracer_provider.add_span_processor(FileProcessor([SharedFile(reports.path)]))
    return reports
