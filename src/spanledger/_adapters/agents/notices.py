"""Warns of a row whose function was not found, once for all of an app's processes.

A child process may be the only one to import a row's module. So a process that has found a row, or has warned of it,
*settles* the row with a file in the family's folder. The process whose settings brought the row in warns as it exits
if nobody has.
"""

import atexit
import hashlib
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..._config.family import Family
from ..._config.handing_on import AGENTS
from ..._core.agents import SCRIPT, AgentRow
from ..._support import contained, warn_once

_INHERITED = os.environ.get(AGENTS, "").split()  # It is read now, before this process sets it for its own children.
_LOSS = "Any runs of it are inferred from their requests, so a budget per turn may not cover a whole run."


class _Expected(NamedTuple):
    """A row that this process has not settled."""

    row: AgentRow
    family: Family
    owner: int | None  # the id of the process whose settings brought the row in, unless an ancestor's did


_expected: dict[str, _Expected] = {}  # by the row's `run`


def expect(row: AgentRow, family: Family) -> None:
    """Note a row that has come into force."""
    owner = None if row.run in _INHERITED else os.getpid()
    _expected[row.run] = _Expected(row, family, owner)
    atexit.unregister(_warn_at_exit)
    atexit.register(_warn_at_exit)


def found(row: AgentRow) -> None:
    """Note that a row's function is traced."""
    expected = _expected.pop(row.run, None)
    if expected and expected.owner != os.getpid():
        _settle(row, expected.family)


def missing(row: AgentRow, cause: str) -> None:
    """Warn that a row's module lacks its function. `cause` is a clause that says what is wrong."""
    if row.module == SCRIPT:  # Another process may run another script.
        return
    expected = _expected.pop(row.run, None)
    if expected and _is_first_to_warn(expected):
        warn_once(("agent", row.run), "%s", _warning(row, cause))


def forget() -> None:
    _expected.clear()
    atexit.unregister(_warn_at_exit)


def describe_unsettled(rows: Iterable[AgentRow], family: Family) -> Iterator[str]:
    """Yield a warning for each row that none of a family's processes has settled."""
    for row in rows:
        if _settle(row, family):
            yield _never_seen(row)


def _warn_at_exit() -> None:
    with contained("warn of an agent that was not found"):
        for expected in list(_expected.values()):
            if expected.owner == os.getpid() and _is_first_to_warn(expected):
                warn_once(("agent", expected.row.run), "%s", _never_seen(expected.row))


def _never_seen(row: AgentRow) -> str:
    cause = "no script defined it" if row.module == SCRIPT else f"{row.module} was never imported"
    return _warning(row, cause)


def _warning(row: AgentRow, cause: str) -> str:
    return f"the agent {row.run} was not found: {cause}. {_LOSS}"


def _is_first_to_warn(expected: _Expected) -> bool:
    family = expected.family
    if family.is_alone and family.founder == os.getpid():
        return True
    return _settle(expected.row, family)


def _settle(row: AgentRow, family: Family) -> bool:
    """Leave the file that settles a row. Return False if another process has already left it."""
    digest = hashlib.sha256(row.run.encode()).hexdigest()
    try:
        family.folder.prepare()
    except OSError:  # With no folder, a warning too many is better than none.
        return True

    try:
        (family.folder.path / f"agent-{digest}").touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True
