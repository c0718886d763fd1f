"""Reads and writes the baseline file, and compares a test's spend with its entry there."""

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
_AMOUNT_BOUND = 2**63
_FLOAT_ROUNDING = 1e-12

Figures = dict[str, float]
"""Amounts by the names in `FIGURES`. An amount of zero is left out."""


class Spent(TypedDict):
    """What one test has spent: in total, by model and by tool.

    A tool's figures cover its own runs and the model calls that were made inside it.
    """

    total: Figures
    models: dict[str, Figures]
    tools: dict[str, Figures]


NOTHING = Spent(total={}, models={}, tools={})


def load(path: Path) -> dict[str, Spent]:
    """Read a baseline file, and return its entries by test name.

    Raise `OSError` if the file cannot be read, and `ValueError`, with the reason, if it is not a valid baseline.
    """
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON, as after a merge conflict: {error}") from None

    if not isinstance(document, dict) or not isinstance(document.get("tests"), dict):
        raise ValueError("it is not a baseline: it has no object named tests")
    if document.get("version") != VERSION:
        raise ValueError(f"this release reads only version {VERSION}")
    return {name: _validated_entry(name, entry) for name, entry in document["tests"].items()}


def _validated_entry(test_name: str, entry: Spent) -> Spent:
    """Return a test's entry with its missing parts filled in. Raise `ValueError` if it has the wrong shape."""
    try:
        spent = Spent(total=entry["total"], models=entry.get("models", {}), tools=entry.get("tools", {}))
        parts = [spent["total"], *spent["models"].values(), *spent["tools"].values()]
        if all(_has_valid_amounts(figures) for figures in parts):
            return spent
    except (KeyError, TypeError, AttributeError):
        pass
    raise ValueError(f"the entry of {test_name!r} is not a total, models and tools with numbers in them")


def _has_valid_amounts(figures: Figures) -> bool:
    return all(0 <= amount < _AMOUNT_BOUND for amount in figures.values())


def save(path: Path, tests: Mapping[str, Spent]) -> None:
    """Write a baseline file.

    The file has one figure to a line, a fixed order and no timestamp, so that a diff shows only what changed.
    """
    entries = {}
    for name in sorted(tests):
        entries[name] = {part: figures for part, figures in tests[name].items() if figures}

    text = json.dumps({"version": VERSION, "tests": entries}, indent=2) + "\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "ascii", newline="\n")


def describe_excess(recorded: Spent, spent: Spent, tolerance: float) -> list[str]:
    """Return lines that say which totals are over the baseline, and which models and tools grew.

    The list is empty if every total is within the tolerance.
    """
    lines = []
    for name in FIGURES:
        allowed = recorded["total"].get(name, 0)
        if name != "unpriced_calls":  # A call with no price gets no tolerance, because it could cost anything.
            allowed *= 1 + tolerance
        if spent["total"].get(name, 0) > allowed + _FLOAT_ROUNDING:
            lines.append(_describe_change(name, recorded["total"], spent["total"]))

    if lines:
        lines += _describe_growth("model", recorded["models"], spent["models"])
        lines += _describe_growth("tool", recorded["tools"], spent["tools"])
    return lines


def _describe_growth(kind: str, recorded: Mapping[str, Figures], spent: Mapping[str, Figures]) -> Iterator[str]:
    """Yield a line for each model or tool that is new or has a larger figure than in the baseline."""
    for name, after in spent.items():
        before = recorded.get(name, {})
        changes = []
        for figure in FIGURES:
            if after.get(figure, 0) > before.get(figure, 0):
                changes.append(_describe_change(figure, before, after))

        if changes:
            verb = "grew" if before else "is new"
            yield f"{kind} {name!r} {verb}: {', '.join(changes)}"


def _describe_change(figure: str, before: Figures, after: Figures) -> str:
    old_amount = before.get(figure, 0)
    new_amount = after.get(figure, 0)
    text = f"{figure} {format_amount(figure, old_amount)} -> {format_amount(figure, new_amount)}"
    if old_amount:
        text += f" ({new_amount / old_amount - 1:+.0%})"
    return text


def format_amount(figure: str, amount: float) -> str:
    """Format a cost in dollars, and any other figure as a whole number."""
    if figure == "cost_usd":
        return f"${amount:,.6f}"
    return f"{amount:,.0f}"
