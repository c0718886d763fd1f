import copy
import inspect
import pickle
import subprocess
import sys
import traceback
from importlib import metadata

import pytest

import spanledger
from spanledger import types
from spanledger.asgi import BudgetMiddleware

EXCEPTIONS = [spanledger.SpanledgerError, spanledger.BudgetExhausted, spanledger.UsageMissing]


def in_a_new_process(program):
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout.split()


def test_the_version_is_that_of_the_installed_package():
    assert spanledger.__version__ == metadata.version("spanledger")


def test_the_version_and_the_exceptions_load_no_other_module():
    program = """
import importlib, sys, typing
before = set(sys.modules)
import spanledger
spanledger.__version__, spanledger.SpanledgerError, spanledger.BudgetExhausted, spanledger.UsageMissing
print(*set(sys.modules) - before)
"""
    assert in_a_new_process(program) == ["spanledger"]


@pytest.mark.parametrize("name", ["asgi", "instrumentors", "types"])
def test_a_public_module_is_an_attribute_without_being_imported(name):
    program = f"import spanledger; print({name!r} in dir(spanledger), spanledger.{name}.__name__)"
    assert in_a_new_process(program) == ["True", f"spanledger.{name}"]


def test_what_the_functions_return_is_of_the_public_types(traces):
    traces.instrument(budgets=[spanledger.Budget(name="daily", per="all", cost_usd=1)])
    block = spanledger.turn("job")
    with block as turn:
        spanledger.charge(0.25)
        turn.mark_incomplete()

    assert type(block) is types.TurnBlock
    assert type(turn.report.usage) is types.UsageTotals
    assert type(turn.report.budgets[0]) is types.BudgetUse
    assert type(turn.report.events[0]) is types.Event
    assert type(turn.report.failure.retry) is types.Retry
    assert type(spanledger.account("daily").status()[0]) is types.BudgetStatus


@pytest.mark.parametrize("kind", EXCEPTIONS)
def test_an_exception_has_its_public_name_in_a_traceback_and_in_a_pickle(kind):
    error = kind("refused")
    assert isinstance(error, spanledger.SpanledgerError)
    assert traceback.format_exception_only(error) == [f"spanledger.{kind.__name__}: refused\n"]
    assert pickle.dumps(error, protocol=0).startswith(f"cspanledger\n{kind.__name__}\n".encode())
    assert inspect.getsource(kind).startswith(f"class {kind.__name__}(")


@pytest.mark.parametrize("duplicate", [copy.copy, lambda error: pickle.loads(pickle.dumps(error))])
def test_a_refusal_that_an_app_makes_for_its_own_tests_keeps_its_fields(duplicate):
    error = duplicate(spanledger.BudgetExhausted("refused", budget="daily", dimension="cost_usd", used=2, max=1))
    assert (str(error), error.budget, error.dimension, error.used, error.max) == ("refused", "daily", "cost_usd", 2, 1)
    assert (error.cause, error.key, error.resets_at, error.report) == ("spent", None, None, None)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: spanledger.Turn("support"), r"a Turn cannot .* spanledger\.turn\("),
        (lambda: spanledger.Turn("support", budget=None), r"a Turn cannot .* spanledger\.turn\("),
        (lambda: types.TurnBlock("support"), r"a TurnBlock cannot .* spanledger\.turn\("),
        (lambda: spanledger.Account("daily", "acme"), r"an Account cannot .* spanledger\.account\("),
        (lambda: spanledger.Budget(5), r"^Budget\b"),
        (lambda: spanledger.Budget(dollars=5), r"^Budget\b.*dollars"),
        (lambda: BudgetMiddleware(), r"^BudgetMiddleware\b.*app"),
        (lambda: BudgetMiddleware(print, attributes={"tenant.id": "acme"}), r"^BudgetMiddleware's attributes"),
        (lambda: spanledger.BudgetExhausted(), r"^BudgetExhausted\b.*message"),
        (lambda: spanledger.BudgetExhausted("refused", limit=5), r"^BudgetExhausted\b.*limit"),
        (lambda: spanledger.UsageMissing("no usage", "a reply"), r"^UsageMissing\b"),
    ],
)
def test_a_usual_mistake_with_a_class_gets_an_error_that_names_the_class(mistake, message):
    with pytest.raises(TypeError, match=message):
        mistake()
