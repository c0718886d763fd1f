"""What an app under `spanledger run` loses, prints and waits for when its collector is down."""

import re
import threading

import pytest
from budget_redis import free_port
from cli_apps import CALLS, DEADLINE_S, SPANLEDGER, app, finish, of_kind, run, spans_in, started
from cli_collector import Refusal, collector, environment_for
from scripted_provider import Reply

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def each_call_costs_a_quarter(provider):
    provider.script = lambda asked: Reply(input=96_000, output=1000)


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_calls_and_metrics_from_an_outage_arrive_once_the_collector_is_back(tmp_path, protocol):
    port = free_port()
    command = app(tmp_path, CALLS, "calls(3); print(spanledger.flush(timeout=600)); input(); calls(1)")
    with started(SPANLEDGER, "run", "--quiet", *command, env=environment_for(port, protocol)) as process:
        assert process.stdout.readline() == "False\n"
        with collector(protocol, port=port) as received:
            ended = finish(process, "\n")
    assert (received.span_names, [*received.input_tokens().values()]) == (["chat gpt-4o"] * 4, [384_000])
    assert [row for row in ended.rows if "the collector is not taking" not in row] == []


@pytest.mark.parametrize("leaving", ["", "os._exit(0)", "os.kill(os.getpid(), 15); time.sleep(60)"])
def test_every_kind_of_exit_says_what_was_dropped_and_the_file_has_it(tmp_path, leaving):
    env = environment_for(free_port()) | {"OTEL_BSP_MAX_QUEUE_SIZE": "2"}
    command = app(tmp_path, CALLS, "import time; calls(5); spanledger.charge(0.5, name='search')", leaving)
    ended = run("--quiet", "--out", tmp_path / "t", *command, env=env)
    (loss,) = [row for row in ended.rows if "dropped" in row]
    assert re.match(r"spanledger: gave up on the collector: .* dropped 5 model calls and \$1.75 in all", loss)
    assert all(row.startswith("spanledger: ") for row in ended.rows)
    assert len(of_kind(spans_in(tmp_path / "t"), "model_call")) == 5


def test_a_forked_child_neither_sends_nor_counts_what_its_parent_holds(tmp_path):
    source = """
        calls(3)
        spanledger.flush()
        if os.fork() == 0:
            calls(1)
            os._exit(0)
        os.wait()
    """
    ended = run("--quiet", *app(tmp_path, CALLS, source), env=environment_for(free_port()))
    assert re.findall(r"dropped (\d+) model call", ended.err) == ["1", "3"]


def test_a_fork_cancels_a_grpc_export_that_hangs_and_its_spans_are_sent_again(tmp_path):
    source = """
        calls(1)
        input()
        if os.fork() == 0:
            os._exit(0)
        print(os.wait()[1])
    """
    hanging = threading.Event()
    forked = threading.Event()

    def hang_once(path, data):
        if not hanging.is_set():
            hanging.set()
            forked.wait(DEADLINE_S)
            return Refusal("UNAVAILABLE")
        return None

    env = {"OTEL_BSP_SCHEDULE_DELAY": "1", "OTEL_EXPORTER_OTLP_TIMEOUT": "1000", "OTEL_METRICS_EXPORTER": "none"}
    with collector("grpc") as received:
        received.refuse = hang_once
        command = app(tmp_path, CALLS, source)
        with started(SPANLEDGER, "run", "--quiet", *command, env=env | received.environment) as process:
            assert hanging.wait(DEADLINE_S)
            ended = finish(process, "\n")
        forked.set()
    assert (ended.out, received.span_names) == ("0\n", ["chat gpt-4o"])
    assert "skipping fork() handlers" not in ended.err


def test_an_endpoint_that_takes_no_metrics_costs_a_run_one_line(tmp_path):
    source = """
        for _ in range(3):
            if os.fork() == 0:
                calls(1)
                print(spanledger.flush(timeout=60), spanledger.flush(timeout=60))
                os._exit(0)
            os.wait()
    """
    with collector() as received:
        received.refuse = lambda path, data: Refusal(404) if "metrics" in path else None
        ended = run("--quiet", *app(tmp_path, CALLS, source), env=received.environment)
    assert (ended.out, received.span_names) == ("True True\n" * 3, ["chat gpt-4o"] * 3)
    assert ended.rows == [
        "spanledger: the endpoint takes no metrics (HTTP 404). Set OTEL_METRICS_EXPORTER=none to send only spans."
    ]
