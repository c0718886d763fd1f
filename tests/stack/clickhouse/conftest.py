import pytest
from report_output import Reports
from stack_clickhouse import running_pipeline
from stack_history import History


@pytest.fixture(scope="session")
def running(tmp_path_factory):
    with running_pipeline(tmp_path_factory.mktemp("clickhouse")) as pipeline:
        yield pipeline


@pytest.fixture
def pipeline(running):
    running.database.clear()
    return running


@pytest.fixture
def history(pipeline, tmp_path, capsys):
    return History(pipeline, Reports(tmp_path / "spans.jsonl", capsys))
