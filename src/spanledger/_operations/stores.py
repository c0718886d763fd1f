"""Opens the stores that the settings call for. Their modules are imported only then, so none is loaded in vain."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NoReturn

from .._budgets.lazy_store import LazyStore, Place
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


class AppStores:
    """Where the app's own budgets are kept: in the store that it names, or else in the two default ones."""

    def __init__(self, settings: Settings, find_family: Callable[[], Family]) -> None:
        self._address = _address(settings)
        self._on_outage = settings.on_outage
        self._opened: list[SharedStore] = []
        self._named: Store | None = None
        url, _ = self._address
        if url == MEMORY:
            self._named = MemoryStore()
        elif url:
            self._named = self._open(_driver(url))
        else:
            self._family = find_family()
            self._file = self._family.default_file(settings)
            self._windowed = LazyStore(self._file, lambda place: self._open(_driver_at(place)))
            self._windowless = LazyStore(self._family.folder, lambda place: self._open(_driver_at(place)))
            self._windowed.share()
            if not self._family.is_alone:
                self.share()

    def can_serve(self, settings: Settings) -> bool:
        return self._address == _address(settings)

    def store_for(self, settings: Settings, totals: Mapping[RunBudget, Store]) -> Store:
        """Follow these settings from now on, and return the one store through which all budgets are reached."""
        self._on_outage = settings.on_outage
        for opened in self._opened:
            opened.set_on_outage(settings.on_outage)
        if self._named:
            return RoutingStore(self._named, self._named, totals) if totals else self._named
        self._file.rename(self._family.app(settings))
        kept = [budget for budget in settings.budgets if budget.per != "turn"]
        for budget in kept:
            keeper = self._windowed if budget.window else self._windowless
            keeper.expect_use()
        if kept and is_root():  # The user that the app may become need not be able to read these modules.
            from .._budgets.shared import sqlite_backend, store  # noqa: F401
        return RoutingStore(self._windowed, self._windowless, totals)

    def share(self) -> None:
        """Share the budgets that have no window with the other processes of the family."""
        if not self._named:
            self._windowless.share()

    def _open(self, driver: Driver) -> "SharedStore":
        _, namespace = self._address
        store = _shared_store(driver, self._on_outage, namespace)
        self._opened.append(store)
        return store


def open_store(url: str | None, on_outage: str, namespace: str | None = None) -> Store:
    """Return the one store at a URL, or a new one in memory."""
    if url is None or url == MEMORY:
        return MemoryStore()
    return _shared_store(_driver(url), on_outage, namespace)


def open_store_at(place: Place, on_outage: str) -> Store:
    return _shared_store(_driver_at(place), on_outage, None)


def _address(settings: Settings) -> tuple[str | None, str | None]:
    if settings.store_url is None and defaults.is_isolated:
        return MEMORY, settings.store_namespace
    return settings.store_url, settings.store_namespace


def _shared_store(driver: Driver, on_outage: str, namespace: str | None) -> "SharedStore":
    from .._budgets.shared.store import SharedStore

    return SharedStore(namespaces.within(namespace, driver), on_outage=on_outage)


def _driver(url: str) -> Driver:
    if url == WITHHELD:
        return Driver("Redis", _lack_password, str)
    if url.startswith(SQLITE):
        from .._budgets.shared import sqlite_backend

        return sqlite_backend.driver(url.removeprefix(SQLITE))
    from .._budgets.shared import redis_backend

    return redis_backend.driver(url)


def _driver_at(place: Place) -> Driver:
    """Each connection prepares the place again, as its folder can be removed and the process can change its user."""
    drivers: dict[str, Driver] = {}
    path = ""

    def connect() -> Backend:
        nonlocal path
        path = place.prepare()
        return drivers.setdefault(path, _driver(SQLITE + path)).connect()

    def explain(error: Exception) -> str:
        return drivers[path].explain(error) if path in drivers else str(error)

    return _driver(SQLITE)._replace(connect=connect, explain=explain)


def _lack_password() -> NoReturn:
    raise ConnectionError("a URL with a password is not handed to a child process. Give it SPANLEDGER_STORE_URL")
