"""The public value classes document themselves, and their errors name them."""

import dataclasses
import doctest
import inspect

import pytest

import spanledger
from spanledger._config.loading import load
from spanledger._core.budget import Budget
from spanledger._core.failure import Failure, Retry
from spanledger._core.report import BudgetUse, Event, Report, UsageTotals

CLASSES = [Budget, Report, Failure, UsageTotals, BudgetUse, Event, Retry]


@pytest.mark.parametrize("cls", CLASSES)
def test_a_class_has_source_that_documents_every_field_and_method(cls):
    assert f"class {cls.__name__}:" in inspect.getsource(cls)

    fields = [field.name for field in dataclasses.fields(cls)]
    for name in vars(cls).keys() | fields:
        if name.startswith("_"):
            continue
        if name in fields:
            assert f"\n    {name}: " in inspect.getdoc(cls)
        else:
            assert inspect.getdoc(getattr(cls, name))


@pytest.mark.parametrize("cls", CLASSES)
def test_an_unknown_or_positional_argument_gets_an_error_that_names_the_class(cls):
    with pytest.raises(TypeError, match=cls.__name__):
        cls(unknown=1)
    with pytest.raises(TypeError, match=cls.__name__):
        cls(1)


@pytest.mark.parametrize(
    ("cls", "arguments", "message"),
    [
        (Budget, {}, "Budget: a budget needs a limit"),
        (Budget, {"cost_usd": "much"}, "Budget: cost_usd must be a finite number"),
        (Budget, {"tokens": 1, "action": "halt"}, "Budget: unknown action 'halt'"),
        (Budget, {"tokens": 1, "window": "day"}, "Budget: a budget per turn has no window"),
        (Failure, {"category": "network"}, "Failure: category must be one of"),
        (Failure, {"category": "app", "effects": "some"}, "Failure: effects must be one of"),
    ],
)
def test_a_wrong_value_gets_an_error_that_names_the_class(cls, arguments, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        cls(**arguments)


def test_a_wrong_value_in_a_setting_names_the_setting_and_no_class():
    _, problems = load({"SPANLEDGER_BUDGET": "cost_usd=much"})
    assert problems == ["SPANLEDGER_BUDGET: cost_usd must be a finite number such as 20 or 0.5, not 'much'"]


@pytest.mark.parametrize("cls", [Budget, Report])
def test_the_example_in_a_docstring_runs(cls):
    spanledger.instrument()
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(cls), {}, cls.__name__, None, None)
    result = doctest.DocTestRunner().run(example)
    assert result.attempted
    assert not result.failed
