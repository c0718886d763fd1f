"""Settings from the file, the environment and arguments."""

import random
from decimal import Decimal
from pathlib import Path

import pytest
from budget_apps import ask, goes_through, warnings

import spanledger
from spanledger import Budget
from spanledger._budgets.rules import limits_for
from spanledger._config.handing_on import for_inheriting
from spanledger._config.loading import load
from spanledger._config.settings import CONTENT, VARIABLES, Settings
from spanledger._config.values import hide_password
from spanledger._operations import state
from spanledger.instrumentors import OpenAIInstrumentor

EXAMPLE = Path(__file__).parents[2] / "examples" / "spanledger.toml"


@pytest.fixture
def read(tmp_path):
    def read(text=None, environ=(), **arguments):
        environ = dict(environ)
        if text is not None:
            path = tmp_path / "spanledger.toml"
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
            environ["SPANLEDGER_CONFIG"] = str(path)
        return load(environ, **arguments)

    return read


@pytest.fixture
def valid(read):
    def valid(*sources, **arguments):
        settings, problems = read(*sources, **arguments)
        assert problems == []
        return settings

    return valid


def test_the_example_file_says_what_it_seems_to(valid):
    assert valid(config=EXAMPLE) == Settings(
        budgets=(
            Budget(name="runaway", cost_usd=0.5, model_calls=20, keep_back=0.1, action="stop"),
            Budget(
                name="tenant-daily", per="tenant.id", window="day", cost_usd=1, action="stop", when={"plan": "free"}
            ),
            Budget(name="tenant-daily", per="tenant.id", window="day", cost_usd=20, action="stop"),
            Budget(name="monthly", per="all", window="month", cost_usd=5000, warn_at=0.5),
        ),
        prices={"my-deployment": {"input_mtok": Decimal("2.5"), "output_mtok": 10, "cache_read_mtok": 1.25}},
    )


@pytest.mark.parametrize(
    ("name", "line", "filed", "typed", "read_as"),
    [
        ("require_usage", "require_usage = true", True, "false", False),
        ("update_prices", "update_prices = true", True, " Off", False),
        ("stream_usage", "stream_usage = false", False, "true", True),
        ("on_unpriced", 'on_unpriced = "refuse"', "refuse", "Warn ", "warn"),
        ("on_outage", 'store.on_outage = "refuse"', "refuse", "local", "local"),
        ("store_url", 'store.url = "redis://127.0.0.1/1"', "redis://127.0.0.1/1", *["redis://127.0.0.1/2"] * 2),
    ],
)
def test_arguments_come_before_the_environment_and_that_before_the_file(valid, name, line, filed, typed, read_as):
    environ = {f"SPANLEDGER_{name.upper()}": typed}
    assert getattr(valid(line), name) == filed
    assert getattr(valid(line, environ), name) == read_as
    assert getattr(valid(line, environ, **{name: filed}), name) == filed


def test_the_config_argument_replaces_the_file_that_the_environment_names(valid):
    assert not valid("require_usage = true", config=EXAMPLE).require_usage


def test_budgets_merge_by_name_and_prices_by_model(valid):
    text = """
        budget = [{ tokens = 1 }, { name = "kept", tokens = 2 }, { name = "swapped", tokens = 3, action = "stop" }]
        prices.kept = { input_mtok = 1, output_mtok = 1 }
        prices.Swapped = { input_mtok = 1, output_mtok = 1, cache_read_mtok = 1 }
    """
    swapped, rates = Budget(name="swapped", tool_calls=5), {"input_mtok": 2, "output_mtok": 2}
    settings = valid(text, {"SPANLEDGER_BUDGET": "model_calls=4"}, budgets=[swapped], prices={"swapped": rates})
    assert settings.budgets == (Budget(name="default", model_calls=4), Budget(name="kept", tokens=2), swapped)
    assert settings.prices == {"kept": {"input_mtok": 1, "output_mtok": 1}, "swapped": rates}


@pytest.mark.parametrize(
    ("text", "environ", "actions"),
    [
        (None, {"BUDGET": "tokens=1"}, ["alert"]),
        (None, {"BUDGET": "tokens=1", "ON_EXHAUSTED": "stop"}, ["stop"]),
        ('on_exhausted = "stop"', {"BUDGET": "tokens=1"}, ["stop"]),
        ('on_exhausted = "stop"\nbudget = "tokens=1"', {}, ["stop"]),
        ('on_exhausted = "stop"\n[[budget]]\ntokens = 1', {}, ["stop"]),
        ('on_exhausted = "stop"\n[[budget]]\ntokens = 1\naction = "alert"', {}, ["alert"]),
        ('[[budget]]\ntokens = 1\naction = "stop"', {"BUDGET": "tokens=2"}, ["stop"]),
        ('[[budget]]\ntokens = 1\naction = "stop"', {"ON_EXHAUSTED": "alert"}, ["alert"]),
        ('[[budget]]\ntokens = 1\nname = "own"', {"BUDGET": "tokens=2", "ON_EXHAUSTED": "stop"}, ["alert", "stop"]),
    ],
)
def test_on_exhausted_is_the_action_of_the_default_budget(valid, text, environ, actions):
    settings = valid(text, {f"SPANLEDGER_{name}": value for name, value in environ.items()})
    assert [budget.action for budget in settings.budgets] == actions


def test_no_unnamed_budget_takes_the_place_of_another(valid):
    given = [{}, {}, {"name": "default-2"}, {"per": "all", "window": "day"}, {"per": "k" * 200, "window": "day"}]
    names = [budget.name for budget in valid(budgets=[Budget(tokens=1, **each) for each in given]).budgets]
    assert names == ["default", "default-3", "default-2", "all-day", "k" * 180 + "-day"]


@pytest.mark.parametrize(
    "typed",
    [
        "cost_usd=0.50,model_calls=2000",
        " cost_usd = .5 , model_calls = 2_000, ",
        '"cost_usd=$0.50; model_calls=2e3"',
        "Cost-USD=0.5 MODEL_CALLS=2000.0\r",
    ],
)
def test_limits_are_read_as_people_type_them(valid, typed):
    (budget,) = valid(None, {"SPANLEDGER_BUDGET": typed}).budgets
    assert (budget.cost_usd, budget.model_calls) == (0.5, 2000)


@pytest.mark.parametrize(
    ("typed", "meant"), [("True", True), (" YES ", True), ("1", True), ("off", False), ("", False)]
)
def test_flags_are_read_as_people_type_them(valid, typed, meant):
    assert valid(None, {"SPANLEDGER_REQUIRE_USAGE": typed}).require_usage is meant


def test_a_file_from_windows_with_one_budget_table_is_read(valid):
    text = (
        '\ufeffversion = "1"\r\n[Budget]\r\nCost-USD = "$20"\r\nper = " All "\r\nwindow = "Day"\r\naction = "STOP"\r\n'
    )
    assert valid(text).budgets == (Budget(name="all-day", cost_usd=20, per="all", window="day", action="stop"),)


@pytest.mark.parametrize(
    ("text", "place", "advice"),
    [
        ("[[budgets]]\ntokens = 1", "spanledger.toml: unknown key", "Did you mean 'budget'?"),
        ("budget = [{ tokens = 1 }, { cost = 1 }]", "budget 2: unknown key 'cost'", "Did you mean 'cost_usd'?"),
        ("[tools.search]\ncost = 1", "tools.'search'", "Did you mean 'cost_usd'?"),
        ("[tools.search]", "tools.'search'", "cost_usd is missing"),
        ("[tools.web.search]\ncost_usd = 1", "tools.'web'", "needs quotes"),
        ('routes."llm.test/ask" = "opnai_chat"', "routes", "Did you mean 'openai_chat'?"),
        ('routes."llm.test" = "openai_chat"', "routes", "a host and a path"),
        ("budget = { tokens = -1 }", "budget: tokens", "not negative"),
        ("budget = { cost_usd = inf }", "budget: cost_usd", "finite"),
        ("budget = { cost_usd = nan }", "budget: cost_usd", "finite"),
        ("budget = { tokens = true }", "budget: tokens", "such as 20"),
        ("budget = { tokens = 1.5 }", "budget: tokens", "whole number"),
        ("budget = { tokens = 20.000 }", "budget: tokens", "such as 20000"),
        ("budget = { tokens = 1, warn_at = 80 }", "budget: warn_at", "from 0 to 1"),
        ('budget = { tokens = 1, per = "converstion" }', "budget: unknown scope", "Did you mean 'conversation'?"),
        ('budget = { tokens = 1, per = "bagage:id" }', "budget: unknown prefix", "Did you mean 'baggage'?"),
        ('budget = { tokens = 1, per = "day" }', "budget: 'day' is a window", "window = 'day'"),
        ('budget = { tokens = 1, per = "all", window = "daily" }', "budget: unknown window", "Did you mean 'day'?"),
        ('budget = { tokens = 1, window = "day" }', "budget: a budget per turn", 'per = "all"'),
        ('budget = { tokens = 1, action = "stpo" }', "budget: unknown action", "Did you mean 'stop'?"),
        ('budget = { per = "all" }', "budget: a budget needs a limit", "cost_usd"),
        ('budget = [{ tokens = 1, name = "a" }, { tokens = 2, name = "a" }]', "budget 2: two budgets", "own name"),
        ("[prices.gpt-4.1]\ninput_mtok = 1", "prices.'gpt-4'", "needs quotes"),
        ("[prices.mine]\ninput_mtok = 1", "prices.'mine': output_mtok is missing", "million tokens"),
        ('store.uri = "redis://127.0.0.1"', "store: unknown key", "Did you mean 'url'?"),
        ('store.on_outage = "refused"', "store.on_outage", "Did you mean 'refuse'?"),
        ("version = 2", "spanledger.toml", "version = 1"),
        ("\n\ntokens = 20,000", "not valid TOML", "line 3"),
        ("version = 1".encode("utf-16"), "SPANLEDGER_CONFIG", "Save it as UTF-8"),
        ("a = " + "[" * 5000, "SPANLEDGER_CONFIG", "nests too deeply"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_mistake_in_the_file_is_named_with_its_place_and_its_fix(read, text, place, advice):
    (problem,) = read(text)[1]
    assert "spanledger.toml" in problem
    assert place in problem
    assert advice in problem


@pytest.mark.parametrize(
    ("variable", "value", "advice"),
    [
        ("SPANLEDGER_BUDGET", "model_call=3", "Did you mean 'model_calls'?"),
        ("SPANLEDGER_BUDGET", "cost_usd=0,50", "a point for decimals"),
        ("SPANLEDGER_BUDGET", "tokens=20,000", "nothing between thousands"),
        ("SPANLEDGER_BUDGET", "tokens=20 000", "nothing between thousands"),
        ("SPANLEDGER_BUDGET", "tokens=20.000", "such as 20000"),
        ("SPANLEDGER_BUDGET", "tokens=20k", "such as 20"),
        ("SPANLEDGER_BUDGET", "0.50", "NAME=NUMBER"),
        ("SPANLEDGER_BUDGET", "tokens=1,tokens=2", "given twice"),
        ("SPANLEDGER_BUDGET", "tokens=1,action=stop", "SPANLEDGER_ON_EXHAUSTED"),
        ("SPANLEDGER_BUDGETS", "tokens=1", "Did you mean SPANLEDGER_BUDGET?"),
        ("SPANLEDGER_ON_EXHAUSTED", "alerts", "Did you mean 'alert'?"),
        ("SPANLEDGER_STREAM_USAGE", "maybe", "true or false"),
        ("SPANLEDGER_CONFIG", "no-such-file.toml", "No such file"),
        (CONTENT, "spans", "span_only"),
    ],
)
def test_a_mistake_in_the_environment_is_named_and_left_out(read, variable, value, advice):
    settings, (problem,) = read(None, {variable: value})
    assert variable in problem
    assert advice in problem
    only_bears_on_tracing = variable in ("SPANLEDGER_STREAM_USAGE", CONTENT)
    assert settings == Settings(budget_problems=() if only_bears_on_tracing else (problem,))


@pytest.mark.parametrize(
    "url",
    [
        "http://:hunter2@127.0.0.1",
        "hunter2@127.0.0.1:6379",
        "redis://:hunter2@",
        "redis://:hunter2/x@127.0.0.1",
        "redis://:12/hunter2@127.0.0.1",
        "redis://me:12#hunter2@127.0.0.1",
        "redis://me:12?hunter2@127.0.0.1",
        "redis://:hunter2@127.0.0.1/one",
    ],
)
def test_a_malformed_store_url_is_refused_without_showing_its_password(read, url):
    (problem,) = read(store_url=url)[1]
    assert "instrument(store_url=...): not a Redis URL" in problem
    assert "hunter2" not in problem


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("redis://127.0.0.1:6379/0", "redis://127.0.0.1:6379/0"),
        ("rediss://me:hunter2@[::1]:6380", "rediss://***@[::1]:6380"),
        ("redis://:hunter2@x@127.0.0.1/", "redis://***@127.0.0.1/"),
        ("unix:///run/redis.sock?db=1&password=hunter2", "unix:///run/redis.sock?db=1&password=***"),
    ],
)
def test_a_store_url_is_shown_without_its_password(valid, url, shown):
    settings = valid(store_url=url)
    assert hide_password(settings.store_url) == shown
    assert "hunter2" not in repr(settings)


def test_instrument_raises_every_problem_and_changes_nothing(api, traces, monkeypatch):
    traces.instrument(budgets=[Budget(model_calls=0, action="stop")])
    monkeypatch.setenv("SPANLEDGER_BUDGET", "tokens=-1")
    with pytest.raises(ValueError, match=r"SPANLEDGER_BUDGET: tokens .*\ninstrument\(on_outage=\.\.\.\): unknown"):
        spanledger.instrument(on_outage="panic")
    assert not goes_through(api.client)


@pytest.mark.parametrize(
    "environ",
    [
        {"SPANLEDGER_BUDGET": "model_cals=2"},
        {"SPANLEDGER_BUDGTE": "model_calls=2"},
        {"SPANLEDGER_CONFIG": "absent.toml"},
        {"SPANLEDGER_STORE_URL": "mysql://db"},
        {"SPANLEDGER_PRICES": "ours=1"},
    ],
    ids=str,
)
def test_where_nothing_can_be_raised_a_mistake_that_bears_on_budgets_refuses_calls_until_it_is_mended(
    api, provider, monkeypatch, caplog, environ
):
    with monkeypatch.context() as patch:
        for name, value in environ.items():
            patch.setenv(name, value)
        OpenAIInstrumentor().instrument()
        assert not goes_through(api.client)
        with pytest.raises(spanledger.BudgetExhausted):
            ask(api.client)
    assert provider.requests == []
    assert "every model call is refused" in warnings(caplog)[1]
    spanledger.instrument()
    assert goes_through(api.client)


@pytest.mark.parametrize(
    "named",
    [{}, {"on_outage": "local"}, {"max_wait": 1}, {"budgets": []}, {"budgets": [Budget(name="other", tokens=9999)]}],
    ids=str,
)
def test_a_second_instrument_keeps_the_budgets_spend_and_providers_that_it_does_not_name(api, traces, named):
    traces.instrument(budgets=[Budget(per="all", model_calls=2, action="stop")])
    assert goes_through(api.client)
    spanledger.instrument(**named)
    assert [goes_through(api.client) for _ in range(2)] == [True, False]
    assert len(traces.of("model_call")) == 3


def test_a_second_instrument_replaces_a_budget_that_it_names_and_keeps_its_spend(api, traces):
    traces.instrument(budgets=[Budget(per="all", model_calls=1, action="stop")], max_wait=5)
    assert goes_through(api.client)
    spanledger.instrument(budgets=[Budget(per="all", model_calls=2, action="stop")])
    assert [goes_through(api.client) for _ in range(2)] == [True, False]
    assert state.current().settings.max_wait == 5


def test_an_instrumentor_that_is_on_already_takes_the_provider_that_it_is_given(api, traces):
    spanledger.uninstrument()
    spanledger.instrument()
    OpenAIInstrumentor().instrument(tracer_provider=traces.tracer_provider)
    ask(api.client)
    assert len(traces.of("model_call")) == 1


def test_by_default_calls_wait_a_minute_outages_are_rationed_and_a_model_needs_a_price(valid):
    settings = valid()
    assert (settings.max_wait, settings.on_outage, settings.on_unpriced) == (60, "ration", "refuse")


@pytest.mark.parametrize(("typed", "seconds"), [("0", 0), ("2.5", 2.5), (" 30S ", 30)])
def test_max_wait_is_in_seconds(valid, typed, seconds):
    assert valid(environ={"SPANLEDGER_MAX_WAIT": typed}).max_wait == seconds
    assert valid("max_wait = 9", max_wait=seconds).max_wait == seconds


def test_prices_in_a_variable_are_read_as_those_in_a_file(valid):
    typed = valid(environ={"SPANLEDGER_PRICES": "Ours = 2.5/10, meta/llama3.2=0; /videos=0.50"})
    filed = valid("""
        prices.ours = { input_mtok = 2.5, output_mtok = 10 }
        prices."meta/llama3.2" = { input_mtok = 0, output_mtok = 0 }
        prices."/videos" = { cost_usd = 0.5 }
    """)
    assert typed == filed
    assert (list(typed.prices), typed.route_costs) == (["ours", "meta/llama3.2"], {"/videos": Decimal("0.5")})


@pytest.mark.parametrize(
    ("variable", "value", "advice"),
    [
        ("SPANLEDGER_MAX_WAIT", "-1", "max_wait"),
        ("SPANLEDGER_MAX_WAIT", "soon", "max_wait"),
        ("SPANLEDGER_PRICES", "ours=2.5", "is not MODEL=INPUT/OUTPUT"),
        ("SPANLEDGER_PRICES", "ours", "is not MODEL=INPUT/OUTPUT"),
        ("SPANLEDGER_PRICES", "ours=2.5/", "output_mtok"),
        ("SPANLEDGER_STORE_NAMESPACE", "a\x1fb", "like staging"),
    ],
)
def test_a_malformed_wait_price_or_namespace_is_named(read, variable, value, advice):
    _, (problem,) = read(environ={variable: value})
    assert problem.startswith(variable)
    assert advice in problem


def test_a_child_reads_its_parents_arguments_as_the_parent_did(valid, tmp_path):
    budgets = [Budget(name="daily", per="tenant.id", window="day", cost_usd=20, when={"plan": ["a", "b"]})]
    first = valid("[[budget]]\nname = 'daily'\nper = 'all'\ntokens = 1", budgets=budgets, max_wait=0)
    environ = for_inheriting(first)
    parent, _ = load(environ, earlier=first, prices={"ours": {"input_mtok": Decimal("0.1"), "output_mtok": 2}})
    assert valid(environ=for_inheriting(parent)) == parent
    assert (parent.budgets, parent.max_wait, list(parent.prices)) == (tuple(budgets), 0, ["ours"])


def test_a_parents_config_argument_replaces_its_own_variables_file_but_not_a_childs(valid, tmp_path):
    for name in ("replaced", "given", "childs"):
        (tmp_path / name).write_text(f"[[budget]]\nname = '{name}'\ntokens = 1")
    environ = for_inheriting(valid(environ={"SPANLEDGER_CONFIG": f"{tmp_path}/replaced"}, config=tmp_path / "given"))
    assert [budget.name for budget in valid(environ=environ).budgets] == ["given"]
    child = valid(environ=environ | {"SPANLEDGER_CONFIG": f"{tmp_path}/childs"})
    assert [budget.name for budget in child.budgets] == ["childs", "given"]
    assert valid(environ=for_inheriting(child)) == child


def test_without_instrument_a_mistake_is_logged_and_the_other_settings_hold(monkeypatch, caplog):
    monkeypatch.setenv("SPANLEDGER_BUDGET", "tokens=7")
    monkeypatch.setenv("SPANLEDGER_STREAM_USAGE", "maybe")
    with spanledger.turn() as turn:
        assert turn.report.budgets[0].max == 7
    assert ["SPANLEDGER_STREAM_USAGE" in warning for warning in warnings(caplog)] == [True]


ODD = ["nan", "-1", "1e999", "1e-999", "9" * 5000, "0x" + "f" * 5000, "[]", "[[1]]", "{}", "{ a = 1 }", "true", '""']
ODD += ["1979-05-27", '"\\u0000"', '"\\n"', '"٣"', "[", "]", "=", ",", ".", ":", "\0", "é", "1e99999999999999999999"]


def check(settings, problems):
    assert all(0 < len(problem) < 500 and problem.isprintable() for problem in problems), problems
    assert len({(budget.name, str(budget.when)) for budget in settings.budgets}) == len(settings.budgets)
    assert all(0 <= limit.soft_max <= limit.max for budget in settings.budgets for limit in limits_for(budget))
    assert all(rate.is_finite() and rate >= 0 for rates in settings.prices.values() for rate in rates.values())
    return bool(problems)


def test_any_file_gives_sound_settings_or_short_messages(read):
    chance, rejected = random.Random(1), 0
    whole = EXAMPLE.read_text().replace("# [store]\n# url", "[store]\nurl").replace("# on_outage", "on_outage")
    for _ in range(1000):
        lines = [line for line in whole.splitlines() if line and not line.startswith("#")]
        for _ in range(chance.randint(1, 2)):
            at = chance.randrange(len(lines))
            line, cut = lines[at], chance.randrange(len(lines[at]) + 1)
            key = chance.choice([line.split(" = ")[0]] * 4 + ["budget", "prices", "store", "on_exhausted"])
            changes = ["", chance.choice(lines), line[:cut] + line[cut + 1 :], line[:cut] + chance.choice(ODD)]
            lines[at] = chance.choice([*changes, *[f"{key} = {chance.choice(ODD)}"] * 3])
        rejected += check(*read("\n".join(lines)))
    assert 500 < rejected < 1000


def test_any_environment_gives_sound_settings_or_short_messages():
    chance, rejected = random.Random(2), 0
    pieces = [*ODD, "\udc80", *["tokens=", "cost_usd=", "keep_back=", "1", "0", "stop", "redis://", "@", "~", " "] * 4]
    for _ in range(2000):
        variable = chance.choice([*VARIABLES, "SPANLEDGER_CONFIG", *["SPANLEDGER_BUDGET"] * 5])
        rejected += check(*load({variable: "".join(chance.choices(pieces, k=chance.randint(1, 4)))}))
    assert 1000 < rejected < 2000


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"when": "free"}, "when must be a table"),
        ({"when": {"plan": []}}, "1 to 100 values"),
        ({"when": {"plan": None}}, "plan in when must be printable text"),
        ({"when": {"model": "gpt-4o"}}, "Did you mean 'gen_ai.request.model'"),
        ({"when": {"gen_ai.response.model": "gpt-4o"}}, "Did you mean 'gen_ai.request.model'"),
        ({"when": {"gen_ai.tool_name": "search"}}, "Did you mean 'gen_ai.tool.name'"),
        ({"when": {"trace": "1"}}, "is a scope"),
        ({"when": {str(number): "a" for number in range(101)}}, "more than 100 keys"),
        ({"on_missing_key": "deny"}, "Use one of: share, refuse, skip"),
    ],
)
def test_a_malformed_policy_names_its_cause(given, message):
    with pytest.raises(ValueError, match=message):
        Budget(tokens=1, **given)


def test_variants_are_replaced_together_and_need_one_scope(tmp_path):
    plan = '[[budget]]\nname = "daily"\nper = "tenant.id"\nwindow = "Week"\ntokens = {}\n{}\n'
    (path := tmp_path / "own.toml").write_text(plan.format(1, 'when.tenant.plan = "free"') + plan.format(2, ""))
    settings, problems = load({}, config=path)
    assert [(b.name, b.window, b.when) for b in settings.budgets] == [
        ("daily", "week", {"tenant.plan": "free"}),
        ("daily", "week", None),
    ]
    assert (problems, settings.warnings) == ([], ())
    own = Budget(name="daily", tokens=3)
    assert load({}, config=path, budgets=[own])[0].budgets == (own,)
    (problem,) = load({}, budgets=[settings.budgets[0], own])[1]
    assert "the same per and window" in problem


def test_the_default_budget_does_not_replace_one_on_a_tool():
    on_a_tool = Budget(tool_calls=3, when={"gen_ai.tool.name": "search"}, action="stop")
    settings, _ = load({"SPANLEDGER_BUDGET": "tokens=9"}, budgets=[on_a_tool])
    assert [(b.name, b.action) for b in settings.budgets] == [("default", "alert"), ("turn-search", "stop")]


def test_a_sqlite_path_is_taken_from_the_file_that_names_it_or_else_the_working_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "settings").mkdir()
    (folder / "own.toml").write_text('[store]\nurl = "SQLite:///budgets.db"')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(folder))
    assert load({}, config="settings/own.toml")[0].store_url == f"sqlite:///{folder}/budgets.db"
    for given, path in (("b.db", tmp_path / "b.db"), ("~/b.db", folder / "b.db"), (folder / "b.db", folder / "b.db")):
        assert load({"SPANLEDGER_STORE_URL": f" sqlite:///{given}\r\n"})[0].store_url == f"sqlite:///{path}"


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("sqlite:///no/such/folder/b.db", "needs a fourth slash"),
        ("sqlite://b.db", "name a file"),
        ("sqlite:///:memory:", "name a file"),
        ("sqlite:///.", "name a file"),
        ("redis+sentinel://:hunter2@127.0.0.1:1", "redis+sentinel://host-a:26379,host-b:26379/NAME"),
        ("redis://:hunter2@127.0.0.1:1,,127.0.0.1:2", "not a Redis URL"),
    ],
)
def test_a_malformed_store_names_the_fix(url, message):
    (problem,) = load({"SPANLEDGER_STORE_URL": url})[1]
    assert message in problem
    assert "hunter2" not in problem
