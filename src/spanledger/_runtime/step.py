"""A step: one node of a hand-built graph."""

from __future__ import annotations

from .context import ParentContext
from .operation import Operation


class Step(Operation):
    kind = "step"
    runs_app_code = True

    def __init__(self, name: str, site: ParentContext, number: int | None = None) -> None:
        super().__init__(f"step {name}", site, {}, number=number)
