"""The baseline file, and what has grown past it."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypedDict

VERSION = 1
FIGURES = (
    "model_calls",
    "tool_calls",
    "input_tokens",
    "output_tokens",
    "estimated_tokens",
    "cost_usd",
    "unpriced_calls",
)

Figures = dict[str, float]
"""By the names above. One that is zero is left out."""


class Spent(TypedDict):
    """What one test has spent. A tool's figures are its runs and the model calls in it."""

    total: Figures
    models: dict[str, Figures]
    tools: dict[str, Figures]


NOTHING = Spent(total={}, models={}, tools={})


def load(path: Path) -> dict[str, Spent]:
    """Raises `OSError`, or `ValueError` with the cause."""
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON, as after a merge conflict: {error}") from None
    if not isinstance(document, dict) or not isinstance(tests := document.get("tests"), dict):
        raise ValueError("it is not a baseline: it has no object named tests")
    if document.get("version") != VERSION:
        raise ValueError(f"this release reads only version {VERSION}")
    return {name: _checked(name, spent) for name, spent in tests.items()}


def _checked(name: str, given: Spent) -> Spent:
    try:
        spent = Spent(total=given["total"], models=given.get("models", {}), tools=given.get("tools", {}))
        parts = spent["total"], *spent["models"].values(), *spent["tools"].values()
        if all(0 <= amount < 2**63 for figures in parts for amount in figures.values()):
            return spent
    except (KeyError, TypeError, AttributeError):
        pass
    raise ValueError(f"the entry of {name!r} is not a total, models and tools with numbers in them")


def save(path: Path, tests: Mapping[str, Spent]) -> None:
    """One figure to a line, in a fixed order and with no time in it, so that a diff shows only what changed."""
    entries = {name: {part: figures for part, figures in tests[name].items() if figures} for name in sorted(tests)}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"version": VERSION, "tests": entries}, indent=2) + "\n", "ascii", newline="\n")


def excess(before: Spent, now: Spent, tolerance: float) -> list[str]:
    """Lines that say what is past the baseline, and which models and tools grew. None if nothing is.

    A call with no price is never tolerated, as it could cost anything.
    """
    allowed = {name: before["total"].get(name, 0) * (1 + tolerance * (name != "unpriced_calls")) for name in FIGURES}
    over = [name for name in FIGURES if now["total"].get(name, 0) > allowed[name] + 1e-12]
    lines = [_change(name, before["total"], now["total"]) for name in over]
    if over:
        lines += (*_growth("model", before["models"], now["models"]), *_growth("tool", before["tools"], now["tools"]))
    return lines


def _growth(kind: str, before: Mapping[str, Figures], now: Mapping[str, Figures]) -> Iterator[str]:
    for name, figures in now.items():
        was = before.get(name, {})
        if grown := [
            _change(figure, was, figures) for figure in FIGURES if figures.get(figure, 0) > was.get(figure, 0)
        ]:
            yield f"{kind} {name!r} {'grew' if was else 'is new'}: {', '.join(grown)}"


def _change(name: str, before: Figures, now: Figures) -> str:
    was, amount = before.get(name, 0), now.get(name, 0)
    share = f" ({amount / was - 1:+.0%})" if was else ""
    return f"{name} {shown(name, was)} -> {shown(name, amount)}{share}"


def shown(name: str, amount: float) -> str:
    return f"${amount:,.6f}" if name == "cost_usd" else f"{amount:,.0f}"
