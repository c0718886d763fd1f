"""The one list of what we hook in a process."""

import atexit

from opentelemetry.trace import TracerProvider

from .._core.budget import SCOPES_WITHOUT_KEY
from .._grouping import inferred
from .._operations import state
from .._operations.listeners import LISTENERS, Listener
from .._support import contained, deferred, interrupts
from . import children, context, default_executor, exits, propagation, sdk, sigterm, threads
from .sdk import KEY_PATCHES, SDK_PATCHES


class _ProviderListener(Listener):
    def on_tracer_provider(self, provider: TracerProvider) -> None:
        sdk.end_turns_before_its_exit(provider)
        sigterm.install_in_a_worker()


_PROVIDER_LISTENER = _ProviderListener()


def install() -> None:
    if not SDK_PATCHES.active:
        with contained("keep the turn in the context"):
            context.keep_our_entries()
        SDK_PATCHES.apply()
        propagation.PATCHES.apply()
        threads.PATCHES.apply()
        default_executor.PATCHES.apply()
        sdk.keep_exporters_off_the_apps_random_numbers()
        deferred.watch_collector()
        interrupts.pass_through(True)
        atexit.register(exits.end_everything)
        LISTENERS.append(_PROVIDER_LISTENER)
    children.hand_on(state.current().settings)
    sdk.find_provider(state.current())
    if any(budget.when or budget.per not in SCOPES_WITHOUT_KEY for budget in state.current().settings.budgets):
        KEY_PATCHES.apply()


def uninstall() -> None:
    with contained("end open turns"):
        deferred.drain()
        inferred.close_all()
    SDK_PATCHES.remove()
    KEY_PATCHES.remove()
    propagation.PATCHES.remove()
    threads.PATCHES.remove()
    default_executor.PATCHES.remove()
    children.take_back()
    deferred.unwatch_collector()
    interrupts.pass_through(False)
    atexit.unregister(exits.end_everything)
    LISTENERS.remove(_PROVIDER_LISTENER)
    with contained("use the budget store"):
        state.current().store.flush()
    state.reset()
