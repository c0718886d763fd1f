"""Reading `[[agent]]` tables, and what `spanledger check` says of them."""

import enum
import re
import textwrap

import pytest

from spanledger._cli.main import main
from spanledger._config.handing_on import for_inheriting
from spanledger._config.loading import load


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "own.toml"


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ('name = "clerk"', "agent 2: run is missing"),
        ("run = 3", "agent 2: run must be text, not int"),
        ('run = "shop.run"', "agent 2 ('shop.run'): run is not MODULE:FUNCTION"),
        ('run = "shop:run()"', "run is not MODULE:FUNCTION"),
        ('run = ":run"', "run is not MODULE:FUNCTION"),
        ('run = "shop.py:run"', "run must name a module, and not a file"),
        ('run = "first:run"', "first:run is given twice"),
        ('run = "shop:run"\nname = ""', "agent 2 ('shop:run'): name must be text"),
        ('run = "shop:run"\ncomplete = true', "unknown key 'complete'. Did you mean 'completed'?"),
        ('run = "shop:run"\ncompleted = {}', "completed is empty"),
        ('run = "shop:run"\ncompleted = { status = [] }', "completed.status is empty"),
        ('run = "shop:run"\ncompleted = { on = 2030-01-01 }', "completed.on must be text, a number"),
        ('run = "shop:run"\ncompleted' + ".a" * 20 + " = 1", "completed nests more than 16 deep"),
    ],
)
def test_a_malformed_row_is_named_with_its_cause_and_puts_the_budgets_in_doubt(row, problem, file):
    file.write_text(f'[[agent]]\nrun = "first:run"\n[[agent]]\n{row}')
    settings, problems = load({}, config=file)
    (message,) = problems
    assert message.startswith("own.toml: agent 2")
    assert problem in message
    assert settings.budget_problems == (message,)


def test_an_argument_replaces_the_files_row_for_the_same_function_and_a_child_gets_both(file):
    class Status(enum.Enum):
        DONE = 1

    file.write_text('[[agent]]\nrun = "a:run"\nname = "kept"\n[[agent]]\nrun = "b:run"\nname = "replaced"')
    settings, problems = load({}, config=file, agents=[{"run": "b:run", "completed": {"status": (Status.DONE, None)}}])
    assert problems == []
    rows = [(row.run, row.name, row.endings.completed) for row in settings.agents]
    assert rows == [("a:run", "kept", None), ("b:run", None, {"status": ["DONE", None]})]
    assert load(for_inheriting(settings))[0].agents == settings.agents


SOURCES = {
    "shop/__init__.py": "from .agent import Clerk as Agent\nfrom . import base\nraise SystemExit('it was imported')",
    "shop/base.py": "import abc\nclass Base(abc.ABC):\n    async def run(self): ...",
    "shop/agent.py": """
        from shop import base
        class Clerk(base.Base):
            def step(self): ...
        try:
            def answer(): ...
        except ImportError:
            pass
        made = Clerk()
    """,
    "shop/spread/lazy.py": "def __getattr__(name): ...",
    "circle.py": "from circle import run",
    "broken.py": "def run(:",
}


@pytest.mark.parametrize(
    ("run", "said"),
    [
        ("shop.agent:answer", r"found at .*agent\.py:6"),
        ("shop:Agent.step", r"found at .*agent\.py:4"),
        ("shop:Agent.run", r"found at .*base\.py:3"),
        ("json:dumps", r"found at .*__init__\.py:\d+"),
        ("shop.agent:Clerk.rnu", "not found, as Clerk has no rnu"),
        ("shop.agent:step", "not found, as shop.agent has no step"),
        ("shop.agent:Clerk", "not found, as Clerk is a class"),
        ("shpo.agent:run", "not found, as no module shpo.agent is installed or in the working folder"),
        ("shop.agent:made.run", "looked for when the app runs, as made gets its value only then"),
        ("shop.spread.lazy:run", "looked for when the app runs"),
        ("circle:run", "looked for when the app runs"),
        ("broken:run", "looked for when the app runs, as the source of broken cannot be read"),
        ("__main__:run", "looked for in the script"),
    ],
)
def test_check_says_whether_a_row_was_found_and_runs_none_of_the_app(run, said, file, capsys, monkeypatch):
    monkeypatch.setattr("spanledger._cli.check.describe_missing_targets", list)  # It takes a second.
    for name, source in SOURCES.items():
        path = file.parent / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
    file.write_text(f'[[agent]]\nrun = "{run}"\nname = "clerk"\ncompleted = {{ ok = true }}')

    assert main(["check", "--config", str(file)]) == 0
    line = rf'^Agents\n  {re.escape(run)}: {said}.*; named clerk; completed if it returns {{"ok": true}}$'
    assert re.search(line, capsys.readouterr().out, re.M)
