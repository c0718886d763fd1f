"""Opens the stores that the settings call for. A store's modules are imported only when it is opened."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from .._budgets.lazy_store import FileLocation, LazyStore
from .._budgets.memory_store import MemoryStore
from .._budgets.routing_store import RoutingStore, RunBudget
from .._budgets.shared import MEMORY, SQLITE, WITHHELD, namespaces
from .._budgets.shared.backend import Backend
from .._budgets.shared.connection import Driver
from .._budgets.store import Store
from .._config import defaults
from .._config.family import Family
from .._config.settings import Settings
from .._support.processes import is_root

if TYPE_CHECKING:
    from .._budgets.shared.store import SharedStore


class _Address(NamedTuple):
    """The settings that say which store to use."""

    url: str | None  # None for the default stores
    namespace: str | None


class AppStores:
    """The stores of the app's own budgets: the one that the app names, or else the two default ones.

    By default, budgets with a window are in the app's SQLite file. Budgets with none are shared only by a process and
    those that it starts.
    """

    def __init__(self, settings: Settings, find_family: Callable[[], Family]) -> None:
        self._address = _address_in(settings)
        self._on_outage = settings.on_outage
        self._opened: list[SharedStore] = []
        self._named: Store | None = None

        url = self._address.url
        if url == MEMORY:
            self._named = MemoryStore()
        elif url:
            self._named = self._open(_driver(url))
        else:
            self._family = find_family()
            self._file = self._family.default_file(settings)
            self._windowed = LazyStore(self._file, self._open_at)
            self._windowless = LazyStore(self._family.folder, self._open_at)
            self._windowed.share()
            if not self._family.is_alone:
                self.share()

    @property
    def is_named(self) -> bool:
        """Whether the settings name a store. Only such a one can be found by a process outside the family."""
        return self._named is not None

    def can_serve(self, settings: Settings) -> bool:
        """Return whether new settings name the same store and namespace."""
        return self._address == _address_in(settings)

    def store_for(self, settings: Settings, totals: Mapping[RunBudget, Store]) -> Store:
        """Follow these settings from now on, and return the one store through which all budgets are reached.

        `totals` has the budget and the store of each `spanledger run --total` that this process is in.
        """
        self._on_outage = settings.on_outage
        for opened in self._opened:
            opened.set_on_outage(settings.on_outage)

        if self._named and totals:
            return RoutingStore(self._named, self._named, totals)
        if self._named:
            return self._named

        self._file.rename(self._family.app(settings))
        stored_budgets = [budget for budget in settings.budgets if budget.per != "turn"]
        for budget in stored_budgets:
            default_store = self._windowed if budget.window else self._windowless
            default_store.expect_use()
        if stored_budgets and is_root():
            # The app may later become a user that cannot read these modules.
            from .._budgets.shared import running_windows, sqlite_backend, store  # noqa: F401
        return RoutingStore(self._windowed, self._windowless, totals)

    def share(self) -> None:
        """Share the budgets that have no window with the other processes of the family."""
        if not self._named:
            self._windowless.share()

    def reaches_other_processes(self) -> bool:
        """Share the budgets that have no window, and return whether another process can then count in their store."""
        if self._named:
            return self._address.url != MEMORY
        self._windowless.share()
        return self._windowless.is_in_its_file()

    def _open(self, driver: Driver) -> "SharedStore":
        store = _shared_store(driver, self._on_outage, self._address.namespace)
        self._opened.append(store)
        return store

    def _open_at(self, place: FileLocation) -> "SharedStore":
        return self._open(_driver_at(place))


def open_store(url: str | None, on_outage: str, namespace: str | None = None) -> Store:
    """Return the store at a URL, or a new one in memory."""
    if url is None or url == MEMORY:
        return MemoryStore()
    return _shared_store(_driver(url), on_outage, namespace)


def open_store_at(place: FileLocation, on_outage: str) -> Store:
    """Return the store in the SQLite file that `place` prepares."""
    return _shared_store(_driver_at(place), on_outage, None)


def _address_in(settings: Settings) -> _Address:
    if settings.store_url is None and defaults.is_isolated:
        return _Address(MEMORY, settings.store_namespace)
    return _Address(settings.store_url, settings.store_namespace)


def _shared_store(driver: Driver, on_outage: str, namespace: str | None) -> "SharedStore":
    from .._budgets.shared import running_windows
    from .._budgets.shared.store import SharedStore

    return SharedStore(namespaces.within(namespace, running_windows.followed(driver)), on_outage=on_outage)


def _driver(url: str) -> Driver:
    if url == WITHHELD:
        return Driver("Redis", _fail_for_withheld_password, str)

    if url.startswith(SQLITE):
        from .._budgets.shared import sqlite_backend

        return sqlite_backend.driver(url.removeprefix(SQLITE))

    from .._budgets.shared import redis_backend

    return redis_backend.driver(url)


def _driver_at(place: FileLocation) -> Driver:
    """Return a SQLite driver that prepares its place anew for each connection.

    The folder may have been removed since the last one, or the process may have changed its user.
    """
    drivers: dict[str, Driver] = {}  # by path
    path = ""

    def connect() -> Backend:
        nonlocal path
        path = place.prepare()
        if path not in drivers:
            drivers[path] = _driver(SQLITE + path)
        return drivers[path].connect()

    def explain(error: Exception) -> str:
        if path not in drivers:
            return str(error)
        return drivers[path].explain(error)

    def close() -> None:
        for driver in list(drivers.values()):
            driver.close()

    return _driver(SQLITE)._replace(connect=connect, explain=explain, close=close)


def _fail_for_withheld_password() -> NoReturn:
    raise ConnectionError("a URL with a password is not handed to a child process. Give it SPANLEDGER_STORE_URL")
