"""Whole apps give the same output under `spanledger run` as they do bare, and their calls are counted."""

import os
import venv

import pytest
from cli_apps import CLIENT, SCRIPTS, SPANLEDGER, app, finish, of_kind, run, spans_in, started
from cli_collector import collector
from scripted_provider import Reply

pytestmark = pytest.mark.slow

posix = pytest.mark.skipif(os.name != "posix", reason="needs signals")


def bare(*command, **options):
    with started(*command, **options) as process:
        return finish(process)


def calls_in(path):
    return of_kind(spans_in(path), "model_call")


HOOK = """
import importlib.machinery, importlib.util, sys

class Hook:
    def find_spec(self, name, path=None, target=None):
        if name != sys.argv[1]:
            return None
        spec = FIND
        assert isinstance(spec.loader, importlib.machinery.SourceFileLoader)
        load = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (load(module), print("hooked", module.__name__))
        return spec

    def again(self, name):
        sys.meta_path.remove(self)
        return importlib.util.find_spec(name)

    def others(self, name, path):
        found = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        return next(filter(None, found))

sys.meta_path.insert(PLACE, Hook())
"""


@pytest.mark.parametrize("module", ["openai", "openai._base_client"])
@pytest.mark.parametrize("first", ["", "import spanledger"], ids=["before us", "after us"])
@pytest.mark.parametrize(
    ("find", "place"),
    [("self.again(name)", "0"), ("self.others(name, path)", "0"), ("self.others(name, path)", "-1")],
    ids=["finds again", "asks the others", "stands behind"],
)
def test_an_import_hook_of_the_apps_runs_once_and_the_module_is_still_patched(
    tmp_path, provider, module, first, find, place
):
    if place == "-1":
        place = "sys.meta_path.index(importlib.machinery.PathFinder)"
    hook = HOOK.replace("FIND", find).replace("PLACE", place)
    rest = """
        module = sys.modules[sys.argv[1]]
        print(type(module.__loader__).__name__, type(module.__spec__.loader).__name__)
        list(ask(stream=True))
    """
    ended = run("--quiet", "--out", tmp_path / "t", *app(tmp_path, first, hook, CLIENT, rest), module)
    assert ended == (0, f"hooked {module}\nSourceFileLoader SourceFileLoader\n", "")
    # Only the client's own patch asks a stream for its usage.
    assert [call["usage.source"] for call in calls_in(tmp_path / "t")] == ["provider"]


@pytest.mark.parametrize("first", ["", "import spanledger"], ids=["before us", "after us"])
def test_an_app_may_wrap_every_finder(tmp_path, provider, first):
    profiler = """
        import sys

        class Timed:
            def __init__(self, finder):
                self.finder = finder

            def __getattr__(self, name):
                return getattr(self.finder, name)

        sys.meta_path[:] = map(Timed, sys.meta_path)
    """
    ended = run("--quiet", "--out", tmp_path / "t", *app(tmp_path, first, profiler, CLIENT, "list(ask(stream=True))"))
    assert ended == (0, "", "")
    assert [call["usage.source"] for call in calls_in(tmp_path / "t")] == ["provider"]


def test_a_warning_of_a_package_that_we_wait_for_points_at_the_apps_import(tmp_path):
    for name in ("groq", "websockets"):
        (tmp_path / f"{name}.py").write_text("import warnings; warnings.warn(__name__, stacklevel=2)")
    ended = run("--quiet", *app(tmp_path, "import groq", "import websockets"))
    places = [row.rpartition(os.sep)[2] for row in ended.rows if "UserWarning" in row]
    assert places == ["app.py:1: UserWarning: groq", "app.py:2: UserWarning: websockets"]


SEEDED = """
import random, spanledger
from opentelemetry import trace
for question in range(4):
    random.seed(42)
    with spanledger.turn(budget=spanledger.Budget(model_calls=1)):
        ask(), ask()
    spanledger.flush()
    print(random.random())
"""


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_a_seeded_app_draws_the_same_numbers_and_loses_no_call(tmp_path, provider, protocol):
    command = app(tmp_path, CLIENT, SEEDED)
    expected = bare(*command).out
    with collector(protocol) as received:
        ended = run("--out", tmp_path / "t", *command, env=received.environment)
    assert ended.out == expected
    assert len({call["id"] for call in calls_in(tmp_path / "t")}) == received.span_names.count("chat gpt-4o") == 8
    assert ended.rows[0].endswith("for 8 model calls")


def test_a_seeded_app_with_its_own_provider_does_too(tmp_path, provider):
    own = """
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        trace.set_tracer_provider(TracerProvider())
    """
    expected = bare(*app(tmp_path, CLIENT, SEEDED)).out
    assert run("--quiet", "--out", tmp_path / "t", *app(tmp_path, CLIENT, own, SEEDED)).out == expected
    assert len({call["id"] for call in calls_in(tmp_path / "t")}) == 8


def test_opentelemetry_is_loaded_with_the_variables_that_the_app_has_set(tmp_path):
    source = """
        import os
        os.environ["OTEL_PROPAGATORS"] = "baggage"
        from opentelemetry import propagate
        print(*propagate.get_global_textmap().fields)
    """
    assert run("--quiet", *app(tmp_path, source)) == (0, "baggage\n", "")


CAPTURES = "import subprocess, sys; print(repr(subprocess.getoutput(' '.join(sys.argv[1:]))))"


def test_a_child_that_is_not_traced_prints_nothing_and_the_receipt_names_it_once(tmp_path):
    venv.create(tmp_path / "other")
    python = tmp_path / "other" / "bin" / "python"
    command = *app(tmp_path, CAPTURES), python, "-c 'print(1)';", python, "-c 'print(2)'"
    ended = run(*command)
    assert ended.out == "'1\\n2'\n"
    assert ended.err.count(f"{python} runs untraced") == 1
    assert run("--quiet", *command).err == ""
    assert "runs untraced and with no budget" in run("--quiet", "--total", "cost_usd=1", *command).err


def test_a_warning_goes_to_the_commands_stderr_and_not_into_output_that_the_app_captures(tmp_path):
    child = app(tmp_path, "import spanledger; spanledger.charge(-1); print('done')", name="child.py")
    in_process = """
        import contextlib, io, spanledger
        with contextlib.redirect_stderr(io.StringIO()) as captured:
            spanledger.add_receipt("not an id")
        print(repr(captured.getvalue()))
    """
    ended = run("--quiet", *app(tmp_path, CAPTURES, in_process), *child)
    assert ended.out == "'done'\n''\n"
    assert [row.split(" ", 2)[1] for row in ended.rows] == ["charge()", "add_receipt()"]


def test_an_exporters_complaint_is_kept_out_of_captured_output_too(tmp_path, provider):
    child = app(tmp_path, CLIENT, "ask(); print('done')", name="child.py")
    with collector(answers=False) as received:
        env = received.environment | {"OTEL_EXPORTER_OTLP_TIMEOUT": "1"}
        ended = run("--quiet", *app(tmp_path, CAPTURES), *child, env=env)
    assert ended.out == "'done'\n"
    assert "export" in ended.err


HEADERS = """
import anthropic, contextlib, spanledger
from opentelemetry import context, propagate, trace

client = anthropic.Anthropic(max_retries=0)
asked = {"model": "claude-haiku-4-5", "messages": [{"role": "user", "content": "Hi"}]}
SETUP
with spanledger.turn(), trace.get_tracer("shop").start_as_current_span("request"):
    client.messages.create(max_tokens=5, **asked)
    list(client.messages.create(max_tokens=5, stream=True, **asked))
    with contextlib.suppress(anthropic.APIError):
        client.messages.count_tokens(**asked)
"""
CALLER = "00-" + "1" * 32 + "-" + "2" * 16 + "-01"


@pytest.mark.parametrize(
    "setup",
    ["", f"context.attach(propagate.extract({{'traceparent': '{CALLER}', 'baggage': 'a=b'}}))"],
    ids=["alone", "called by another service"],
)
def test_a_clients_requests_have_the_headers_that_they_had(tmp_path, provider, setup):
    provider.script = lambda asked: Reply(body={"input_tokens": 3}) if "count" in asked.path else Reply()
    command = app(tmp_path, HEADERS.replace("SETUP", setup))

    def headers_sent(ended):
        assert ended.code == 0, ended.err
        sent = [{name.lower(): value for name, value in asked.headers.items()} for asked in provider.requests]
        provider.requests.clear()
        return [(sorted(headers), headers.get("traceparent"), headers.get("baggage")) for headers in sent]

    expected = headers_sent(bare(*command))
    assert len(expected) == 3
    assert headers_sent(run("--quiet", *command)) == expected


def test_the_apps_own_inject_passes_our_span_on(tmp_path):
    source = """
        import spanledger
        from opentelemetry import propagate
        with spanledger.turn():
            propagate.inject(headers := {})
        print(headers["traceparent"].split("-")[2])
    """
    ended = run("--quiet", "--out", tmp_path / "t", *app(tmp_path, source))
    assert [span["id"] for span in spans_in(tmp_path / "t")] == ended.out.split()


@posix
def test_a_simulated_signal_reaches_only_a_handler_of_the_apps(tmp_path):
    source = """
        from _thread import interrupt_main
        import signal, time, spanledger
        signal.signal(signal.SIGINT, signal.default_int_handler)
        interrupt_main(signal.SIGTERM)
        time.sleep(0.2)
        signal.signal(signal.SIGTERM, lambda *_: print("handled"))
        interrupt_main(signal.SIGTERM)
        try:
            interrupt_main()
            time.sleep(20)
        except KeyboardInterrupt:
            print("interrupted")
    """
    command = app(tmp_path, source)
    assert run("--quiet", *command) == bare(*command) == (0, "handled\ninterrupted\n", "")


@posix
def test_our_threads_take_no_signal_that_the_app_waits_for(tmp_path, provider):
    source = """
        import os, signal, time
        list(ask(stream=True))
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
        os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(0.2)
        print(signal.sigwait({signal.SIGUSR1}).name)
    """
    with collector() as received:
        ended = run("--quiet", *app(tmp_path, CLIENT, source), env=received.environment)
    assert ended == (0, "SIGUSR1\n", "")


@pytest.mark.parametrize("padding", range(3))
def test_an_app_that_recurses_to_the_limit_loses_no_billed_call(tmp_path, provider, padding):
    source = f"""
        import spanledger
        from langchain_core.language_models import GenericFakeChatModel
        from langchain_core.messages import AIMessage

        bill = []

        def replies():
            while True:
                reply = AIMessage("x", usage_metadata={{"input_tokens": 7, "output_tokens": 1, "total_tokens": 8}})
                bill.append(reply)
                yield reply

        model = GenericFakeChatModel(messages=replies())

        @spanledger.tool
        def delegate(padding={padding}):
            if padding:
                return delegate.__wrapped__(padding - 1)
            model.invoke("Go on")
            with spanledger.turn("helper"):
                delegate()

        try:
            delegate()
        except RecursionError:
            print(len(bill))
    """
    pytest.importorskip("langchain_core")
    ended = run("--out", tmp_path / "t", *app(tmp_path, source))
    billed = int(ended.out)
    assert billed > 100
    assert sum(call.get("gen_ai.usage.input_tokens", 0) for call in calls_in(tmp_path / "t")) == 7 * billed


@pytest.mark.parametrize(
    "launcher", [(SPANLEDGER, "run", "--quiet"), (SCRIPTS / "opentelemetry-instrument",)], ids=["run", "distro"]
)
def test_half_a_surrogate_pair_loses_no_span_and_no_metric(tmp_path, provider, launcher):
    provider.script = lambda asked: Reply(input=5, model="gpt-4o\ud83d", id="id\ud83d")
    source = r"""
        import spanledger
        BAD = "\ud83d"

        @spanledger.tool(name="tool" + BAD)
        def work():
            spanledger.charge(0.5, name=BAD)
            ask()

        budget = spanledger.Budget(per="tenant.id", model_calls=1)
        keys = {"tenant.id": BAD, BAD: [BAD]}
        with spanledger.turn("turn" + BAD, attributes=keys, conversation_id=BAD, budget=budget):
            work(), ask()
    """
    with collector() as received:
        env = {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf", "OTEL_LOGS_EXPORTER": "none"}
        env["SPANLEDGER_STORE_URL"] = f"sqlite:///{tmp_path}/budgets.db"
        ended = bare(*launcher, *app(tmp_path, CLIENT, source), env=received.environment | env)
    assert ended.without_alerts() == (0, "", "")
    assert {"invoke_agent turn?", "execute_tool tool?", "charge ?", "budget exhausted"} < set(received.span_names)
    assert (received.span_names.count("chat gpt-4o"), [*received.input_tokens().values()]) == (2, [10])


def test_a_library_that_names_a_span_with_one_loses_no_other(tmp_path, provider):
    source = r"""
        from opentelemetry import trace
        with trace.get_tracer("shop").start_as_current_span("job\ud83d") as span:
            span.add_event("\ud83d", {"said": "\ud83d"})
            ask()
    """
    capture = {"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "span_only"}
    with collector() as received:
        assert run("--quiet", *app(tmp_path, CLIENT, source), env=received.environment | capture) == (0, "", "")
    assert received.span_names == ["chat gpt-4o", "job?"]
