"""One key's standing with one budget, for reading it and changing its limits while the app runs."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

from ._budgets import accounts, resolve
from ._budgets.accounts import BudgetStatus
from ._budgets.records import Change, CounterId, Record
from ._core.variants import Variants
from ._operations import state
from ._support import Completion, event_loops

Until = datetime | timedelta | float | str | None
_Answer = Completion[Record | ConnectionError]


class Account:
    """What `account()` returns. Each method asks the store, and raises `ConnectionError` if that is unavailable.

    A change holds in every worker from its next call, and arms the account's alerts again.
    """

    __module__ = "spanledger"

    def __init__(self, variants: Variants, key: str | None, *, in_settings: bool) -> None:
        self._variants, self._key, self._in_settings = variants, key, in_settings

    def status(self) -> Sequence[BudgetStatus]:
        """An item for each limit."""
        return self._statuses(_wait(self._read()))

    def set_limits(self, *, until: Until = None, **limits: float) -> None:
        """Replace these limits of the budget for this key, in every window up to `until`. Its other limits stay."""
        _wait(self._set(limits, until))

    def clear_limits(self) -> None:
        """Go back to the budget's own limits."""
        _wait(self._change(Change("clear")))

    def reset(self) -> None:
        """Start the current window again from zero."""
        _wait(self._change(Change("reset")))

    async def astatus(self) -> Sequence[BudgetStatus]:
        return self._statuses(await _wait_async(self._read()))

    async def aset_limits(self, *, until: Until = None, **limits: float) -> None:
        await _wait_async(self._set(limits, until))

    async def aclear_limits(self) -> None:
        await _wait_async(self._change(Change("clear")))

    async def areset(self) -> None:
        await _wait_async(self._change(Change("reset")))

    def _read(self) -> _Answer:
        store = state.current().store
        return store.read(CounterId.at(self._variants[0], self._key, store.clock()))

    def _change(self, change: Change) -> _Answer:
        store = state.current().store
        return store.change(CounterId.at(self._variants[0], self._key, store.clock()), change)

    def _set(self, limits: Mapping[str, float], until: Until) -> _Answer:
        return self._change(accounts.setting(self._variants, limits, until, state.current().store.clock()))

    def _statuses(self, record: Record) -> Sequence[BudgetStatus]:
        budget = accounts.budget_for(record, self._variants if self._in_settings else ())
        return tuple(accounts.statuses(record, budget or self._variants[-1]))


def account(name: str, key: object = None) -> Account:
    """The account of one key, such as a tenant's id, with the budget called `name`. A budget per `all` needs no key.

    A budget that is not in the settings is looked up in the store, which blocks once. An unknown one is a `ValueError`.
    """
    runtime, name = state.current(), str(name).strip()
    if (variants := runtime.found_budgets.get(name)) is None:
        variants = runtime.found_budgets[name] = accounts.find(name, runtime.budgets, runtime.store)
    own_key = accounts.checked_key(variants, resolve.key_from(key))
    return Account(variants, own_key, in_settings=variants in runtime.budgets)


def _wait(answer: _Answer) -> Record:
    answer.wait()
    return accounts.record_in(answer)


async def _wait_async(answer: _Answer) -> Record:
    await event_loops.wait(answer)
    return accounts.record_in(answer)
