"""Which calls in this process a row makes turns of, and that the app's functions stay as they were."""

import importlib
import inspect
import pickle
import random
import sys
import traceback

import pytest
from agent_apps import turns
from scripted_provider import Reply

import spanledger
from spanledger._patching.in_place import trace_in_place

SHAPES = """
import functools, wrapt

def twice(function):
    @functools.wraps(function)
    def call(*args):
        function(*args)
        return function(*args)
    return call

class Twice:
    def __init__(self, function):
        functools.update_wrapper(self, function)
    def __call__(self):
        self.__wrapped__()
        return self.__wrapped__()

@wrapt.decorator
def proxied(wrapped, instance, args, kwargs):
    return wrapped(*args, **kwargs)

handlers = []
def registered(function):
    handlers.append(function)
    return function

class Base:
    def run(self): return ask()
    @staticmethod
    def static(): return ask()
    @classmethod
    def of_class(cls): return ask()
    @twice
    def retried(self): return ask()
    @proxied
    @classmethod
    def proxy(cls): return ask()
    def __call__(self): return ask()
    def __private(self): return ask()
    def public(self): return self.__private()
    class Inner:
        def run(self): return ask()

class Heir(Base): pass
class Sibling(Base): pass

class Override(Base):
    def run(self): super().run(); return super().run()
    @staticmethod
    def static(): Base.static(); return Base.static()

class Mixin:
    def run(self): return ask()
class Mixed(Mixin, Base): pass

@twice
def retried(): return ask()
@Twice
def retried_by_object(): return ask()
@functools.cache
def cached(): return ask()
@registered
def handler(): return ask()

anonymous = lambda: ask()
partial = functools.partial(ask)
agent = Base()
bound = agent.run
"""


@pytest.mark.parametrize("is_imported_first", [False, True])
@pytest.mark.parametrize(
    ("run", "call", "name"),
    [
        ("Base.run", "Base().run()", "Base"),
        ("Base.run", "bound()", "Base"),
        ("Base.run", "Heir().run()", "Heir"),
        ("Base.run", "Override().run()", "Override"),
        ("Base.run", "Mixed().run()", "Mixed"),
        ("Base.run", "Mixin().run()", None),
        ("Heir.run", "Heir().run()", "Heir"),
        ("Heir.run", "Sibling().run()", None),
        ("Base.static", "Heir().static()", "Base.static"),
        ("Base.static", "Override.static()", "Base.static"),
        ("Base.of_class", "Heir.of_class()", "Heir"),
        ("Heir.of_class", "Sibling.of_class()", None),
        ("Base.retried", "Base().retried()", "Base"),
        ("Base.proxy", "Base.proxy()", "Base"),
        ("Base.__call__", "agent()", "Base"),
        ("Base._Base__private", "agent.public()", "Base"),
        ("Base.Inner.run", "Base.Inner().run()", "Inner"),
        ("retried", "retried()", "retried"),
        ("retried_by_object", "retried_by_object()", "retried_by_object"),
        ("cached", "cached()", "cached"),
        ("handler", "handlers[0]()", "handler"),
        ("anonymous", "anonymous()", "anonymous"),
        ("partial", "partial()", "partial"),
        ("agent", "agent()", "agent"),
        ("agent.run", "agent.run()", "agent.run"),
        ("agent.run", "Base().run()", None),
    ],
)
def test_a_call_of_what_the_row_names_is_one_turn(run, call, name, is_imported_first, write, provider, traces):
    write(SHAPES)
    if is_imported_first:
        importlib.import_module("shop")
    traces.instrument(agents=[{"run": f"shop:{run}"}])
    eval(call, vars(importlib.import_module("shop")))

    assert turns(traces) == ([f"{name}: completed"] if name else [])
    assert all(bool(call.parent) == bool(name) for call in traces.of("model_call"))
    traces.check_bill(provider)


def test_a_function_that_was_imported_by_name_before_tracing_is_traced(write, provider, traces):
    write("def run(): ask()")
    from shop import run as taken

    traces.instrument(agents=[{"run": "shop:run"}])
    taken()
    assert turns(traces) == ["run: completed"]


def test_an_override_in_a_later_subclass_is_traced_and_the_classes_own_hook_still_runs(shop, traces):
    source = """
        class Base:
            def __init_subclass__(cls, flavour=None):
                cls.flavour = flavour
            def run(self): raise NotImplementedError
    """
    app = shop(source, "Base.run")

    class Later(app.Base, flavour="mint"):
        def run(self, depth=1):
            app.ask()
            if depth:
                self.run(depth - 1)

    Later().run()
    assert Later.flavour == "mint"
    assert turns(traces) == ["Later: completed", "  Later: completed"]


def test_the_row_of_a_subclass_comes_before_that_of_its_base(shop, traces):
    traces.instrument(agents=[{"run": "shop:Override.run", "name": "special"}])
    app = shop(SHAPES, "Base.run", name="usual")
    app.Override().run()
    app.Heir().run()
    assert turns(traces) == ["special: completed", "usual: completed"]


def test_a_module_that_turns_tracing_on_above_its_agent_is_traced_as_it_loads(write, provider, traces):
    write("""
        import spanledger, sys
        spanledger.instrument(agents=[{"run": "shop:run"}])
        try:
            from nowhere import run
        except ImportError:
            def run(): ask()
        run()
        tracer = sys.gettrace()
    """)
    assert importlib.import_module("shop").tracer is sys.gettrace()
    assert turns(traces) == ["run: completed"]


def test_a_debuggers_trace_function_misses_no_line_meanwhile(write, provider, traces, tmp_path):
    write("import spanledger\nspanledger.instrument(agents=[{'run': 'shop:run'}])\nx = 1\ndef run(): x\nrun()\nx = 2")
    lines = []

    def debugger(frame, event, argument):
        if frame.f_globals.get("__name__") != "shop":
            return None
        if event == "line":
            lines.append(frame.f_lineno)
        return debugger

    earlier = sys.gettrace()
    sys.settrace(debugger)
    try:
        importlib.import_module("shop")
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(earlier)

    last_line = len((tmp_path / "shop.py").read_text().splitlines())
    assert set(lines) >= set(range(last_line - 5, last_line + 1))
    assert turns(traces) == ["run: completed"]


def test_a_second_instrument_changes_only_the_rows_that_it_names(shop, traces):
    app = shop("def run(): pass\ndef other(): pass", name="first")
    traces.instrument(agents=[{"run": "shop:other"}])
    traces.instrument(require_usage=True)
    app.run()
    traces.instrument(agents=[{"run": "shop:run", "name": "second", "completed": True}])
    app.run()
    app.other()
    assert turns(traces) == ["first: completed", "second: stopped_early", "other: completed"]


def test_a_row_that_is_given_again_finds_a_function_that_was_defined_anew(shop, traces):
    app = importlib.reload(shop("def run(): pass"))
    traces.instrument(agents=[{"run": "shop:run"}])
    app.run()
    assert turns(traces) == ["run: completed"]


def test_uninstrument_leaves_functions_and_classes_as_they_were(write, provider, traces):
    write(SHAPES)
    app = importlib.import_module("shop")
    before = (dict(vars(app.Base)), app.Base.run.__code__, app.Override.run.__code__)
    traces.instrument(agents=[{"run": "shop:Base.run"}, {"run": "later:run"}])
    spanledger.uninstrument()
    assert (dict(vars(app.Base)), app.Base.run.__code__, app.Override.run.__code__) == before

    write("def run(): pass", "later")
    traces.instrument()
    importlib.import_module("later").run()
    app.Base().run()
    assert turns(traces) == []


def test_a_traced_function_looks_and_pickles_as_before(write, traces):
    write('async def run(task: str, /, steps=3, *, quiet=False, **more):\n    "Runs."\n    yield 1 / 0')
    run = importlib.import_module("shop").run

    def looks():
        return inspect.getfullargspec(run), inspect.getsource(run), inspect.isasyncgenfunction(run), dict(vars(run))

    before = looks()
    traces.instrument(agents=[{"run": "shop:run"}])
    assert looks() == before
    assert pickle.loads(pickle.dumps(run)) is run
    with pytest.raises(TypeError, match=r"run\(\) missing 1 required positional argument: 'task'"):
        run()
    with pytest.raises(ZeroDivisionError) as raised:
        anext(run("task")).send(None)
    assert "yield 1 / 0" in "".join(traceback.format_exception(raised.value))
    assert turns(traces) == ["run: failed"]


@pytest.mark.parametrize("seed", range(30))
def test_any_signature_gets_its_arguments_as_before(seed):
    rng = random.Random(seed)
    choices = [["a", "/"], ["b"], ["c=1"], rng.choice([["*rest"], ["*", "d=2"], ["*rest", "d"]]), ["**more"]]
    parameters = ", ".join(parameter for choice in choices if rng.random() < 0.6 for parameter in choice)
    namespace = {}
    exec(f"def outer(z, y):\n    def run({parameters}): z, y; return locals()\n    return run", namespace)
    run = namespace["outer"](8, 9)
    calls = [(range(rng.randrange(5)), dict.fromkeys(rng.sample("abcde", rng.randrange(3)), 7)) for _ in range(30)]

    def results():
        for args, kwargs in calls:
            try:
                yield run(*args, **kwargs)
            except TypeError as error:
                yield str(error)

    before = list(results())
    begun = []
    trace_in_place(run, lambda *call: begun.append(call))
    assert list(results()) == before
    assert len(begun) == sum(isinstance(result, dict) for result in before)


@pytest.mark.parametrize(
    ("run", "cause"),
    [
        ("rnu", "shop has no rnu"),
        ("Base.rnu", "Base has no rnu"),
        ("Base", "Base is a class. Name the method that runs it, as in Base.run"),
        ("TOOLS", "TOOLS is a list, and no Python function"),
    ],
)
def test_a_name_that_is_no_function_gets_one_warning(run, cause, shop, traces, caplog):
    shop(SHAPES, run)
    traces.instrument(agents=[{"run": f"shop:{run}"}])
    (warning,) = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert warning.startswith(f"spanledger: the agent shop:{run} was not found: {cause}. ")


@pytest.mark.parametrize("method", ["invoke", "stream"])
def test_a_row_for_a_listed_frameworks_run_makes_no_second_turn(method, provider, traces):
    agents = pytest.importorskip("langchain.agents")
    model = pytest.importorskip("langchain_openai").ChatOpenAI(model="gpt-4o")
    traces.instrument(agents=[{"run": f"langgraph.pregel:Pregel.{method}"}])
    provider.play(Reply())
    agents.create_agent(model, name="clerk").invoke({"messages": "Hello"})
    assert turns(traces) == ["clerk: completed"]


@pytest.mark.integration
@pytest.mark.parametrize("method", ["run", "run_sync"])
def test_a_row_for_a_frameworks_class_method_makes_no_second_turn(method, provider, traces, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    agents = pytest.importorskip("agents")
    traces.instrument(agents=[{"run": f"agents:Runner.{method}"}])
    config = agents.RunConfig(tracing_disabled=True)
    agents.Runner.run_sync(agents.Agent(name="clerk", model="gpt-4o"), "Hello", run_config=config)
    assert turns(traces) == ["clerk: completed"]
