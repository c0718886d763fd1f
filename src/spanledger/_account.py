"""Lets a running app read what one key has used of a budget, and change that key's limits."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

from ._budgets import accounts, resolve
from ._budgets.accounts import BudgetStatus
from ._budgets.records import Change, CounterId, Record
from ._core.variants import Variants
from ._operations import state
from ._support import Completion, event_loops

Until = datetime | timedelta | float | str | None
_StoreAnswer = Completion[Record | ConnectionError]


class Account:
    """What one key, such as a tenant, has used of one budget, and the limits that apply to that key.

    Get one from `spanledger.account()`. Every method asks the budget store. A change holds in every worker from its
    next call, and lets the account's alerts fire again.

    Raises:
        TypeError: If the class is called directly.
    """

    _variants: Variants
    _key: str | None
    _in_settings: bool  # False for a budget that is known only from the store.

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError('an Account cannot be created directly. Call spanledger.account("budget name", key)')

    @classmethod
    def _create(cls, variants: Variants, key: str | None, *, in_settings: bool) -> "Account":
        created = object.__new__(cls)
        created._variants = variants
        created._key = key
        created._in_settings = in_settings
        return created

    def status(self) -> Sequence[BudgetStatus]:
        """Read what the key has used in the current window.

        Returns:
            A `BudgetStatus` for each limit of the budget.

        Raises:
            ConnectionError: If the store is unavailable.

        Example:
            for limit in spanledger.account("daily", "acme").status():
                print(limit.dimension, limit.used, limit.max)
        """
        record = wait_for_record(self._read())
        return self._statuses(record)

    def set_limits(self, *, until: Until = None, **limits: float) -> None:
        """Give the key its own values for some of the budget's limits. The other limits stay as they are.

        Args:
            until: When the key goes back to the budget's values: a `datetime`, a `timedelta` from now, Unix seconds, or
                text such as `12h` or `2031-01-31T18:00`. A time with no zone is in UTC. By default the new values hold
                in every later window too.
            **limits: The new values, such as `cost_usd=100`. Each must be for a limit that the budget already has.

        Raises:
            ValueError: If no limit is given, a limit is not valid for this budget, or `until` is not a future time.
            ConnectionError: If the store is unavailable.

        Example:
            spanledger.account("daily", "acme").set_limits(cost_usd=100, until="12h")
        """
        wait_for_record(self._override(limits, until))

    def clear_limits(self) -> None:
        """Put the key back on the budget's own limits.

        Raises:
            ConnectionError: If the store is unavailable.
        """
        wait_for_record(self._change(Change("clear")))

    def reset(self) -> None:
        """Set what the key has used in the current window back to zero.

        Raises:
            ConnectionError: If the store is unavailable.
        """
        wait_for_record(self._change(Change("reset")))

    async def astatus(self) -> Sequence[BudgetStatus]:
        """Read what the key has used, like `status()`, without blocking the event loop.

        Returns:
            A `BudgetStatus` for each limit of the budget.

        Raises:
            ConnectionError: If the store is unavailable.
        """
        record = await _await_record(self._read())
        return self._statuses(record)

    async def aset_limits(self, *, until: Until = None, **limits: float) -> None:
        """Give the key its own limits, like `set_limits()`, without blocking the event loop.

        Args:
            until: When the key goes back to the budget's values, in any form that `set_limits()` takes.
            **limits: The new values, such as `cost_usd=100`. Each must be for a limit that the budget already has.

        Raises:
            ValueError: If no limit is given, a limit is not valid for this budget, or `until` is not a future time.
            ConnectionError: If the store is unavailable.
        """
        await _await_record(self._override(limits, until))

    async def aclear_limits(self) -> None:
        """Put the key back on the budget's own limits, without blocking the event loop.

        Raises:
            ConnectionError: If the store is unavailable.
        """
        await _await_record(self._change(Change("clear")))

    async def areset(self) -> None:
        """Set what the key has used in the current window back to zero, without blocking the event loop.

        Raises:
            ConnectionError: If the store is unavailable.
        """
        await _await_record(self._change(Change("reset")))

    def _read(self) -> _StoreAnswer:
        store = state.current().store
        return store.read(self._counter_at(store.clock()))

    def _change(self, change: Change) -> _StoreAnswer:
        store = state.current().store
        return store.change(self._counter_at(store.clock()), change)

    def _override(self, limits: Mapping[str, float], until: Until) -> _StoreAnswer:
        now = state.current().store.clock()
        return self._change(accounts.change_for_limits(self._variants, limits, until, now))

    def _counter_at(self, now: float) -> CounterId:
        return CounterId.at(self._variants[0], self._key, now)

    def _statuses(self, record: Record) -> Sequence[BudgetStatus]:
        configured = self._variants if self._in_settings else ()
        budget = accounts.budget_for(record, configured) or self._variants[-1]
        now = state.current().store.clock()
        return tuple(accounts.statuses(record, budget, now))


def account(name: str, key: object = None) -> Account:
    """Get one key's account with a budget, to read what the key has used or to change its limits.

    A budget that is not in the settings is looked up in the store. That blocks, but only the first time.

    Args:
        name: The budget's name.
        key: The key, such as a tenant's id. Leave it out for a budget per `all`. For any other budget, leaving it out
            selects the total that is shared by all work that lacks a key.

    Returns:
        The `Account`.

    Raises:
        ValueError: If no budget has that name, the store has several that do, the budget is per turn, or a key is given
            for a budget per `all`.
        ConnectionError: If the budget has to be looked up and the store is unavailable.

    Example:
        spanledger.account("daily", "acme").set_limits(cost_usd=100, until="12h")
    """
    runtime = state.current()
    name = str(name).strip()

    variants = runtime.found_budgets.get(name)
    if variants is None:
        variants = accounts.find(name, runtime.budgets, runtime.store)
        runtime.found_budgets[name] = variants

    checked_key = accounts.checked_key(variants, resolve.key_from(key))
    return Account._create(variants, checked_key, in_settings=variants in runtime.budgets)


def wait_for_record(answer: _StoreAnswer) -> Record:
    """Block until the store has answered, and return its record. Raise `ConnectionError` if it is unavailable."""
    answer.wait()
    return accounts.record_in(answer)


async def _await_record(answer: _StoreAnswer) -> Record:
    await event_loops.wait(answer)
    return accounts.record_in(answer)
