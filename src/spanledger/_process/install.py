"""The one list of what spanledger hooks in a process, under all three ways of starting.

`spanledger run`, `opentelemetry-instrument` and `instrument()` all call `install()`. `install_basics()` is the part
that an app needs even if it traces no library, so the middleware calls it too. Importing a module registers nothing,
with two exceptions:

- `_public.py` calls `install_basics()`. The package loads it when the app first uses a public name.
- `_budgets/shared/forks.py` registers the exit handler that closes SQLite's connections. That handler has to run last,
  also in the commands that open a store and trace nothing.

The remaining hooks depend on the way of starting or on what the app does, so they are installed where that is known:

- Each library's own patches: `LIBRARIES` in `_instrument.py`. Classes that are known only once a run has begun, such
  as the app's own tools, are wrapped then, through `override_patches` in `_adapters/frameworks` and
  `lazy_patches` in `_adapters/langchain`.
- The functions that `[[agent]]` tables name, and a trace function while a script has yet to define one:
  `_adapters/agents`.
- The watch for model hosts that are reached by other ways: `_adapters/unseen`, while any library is traced.
- The patches on Starlette: `_web/starlette.py`, while the settings have a `[web]` table.
- The hooks inside a worker of Ray's: `carriers/ray_worker.py`, as the worker connects.
- The import hook that patches a module once the app imports it: `_patching/imports.py`, from the first such patch.
- The hooks that follow a turn through a generator: `blocks.py`, once a generator opens a turn.
- The SIGTERM handler: `sigterm.py`, under `spanledger run` and in the workers of `multiprocessing`. A launched
  process reserves its place, in `hidden_sigterm.py`, as it starts its first thread.
- The set-up of the SDK: `distro.py`, under `opentelemetry-instrument` with no distro.
- The fallback providers, the trace file, the relay of warnings and `--total`: `_launch/start.py`, under
  `spanledger run`.
- The hooks that put off tracing until a launched or child process needs it: `_launch/bootstrap`.
"""

import atexit

from opentelemetry.trace import TracerProvider

from .._config.settings import Settings, is_disabled
from .._core.budget import SCOPES_WITHOUT_KEY
from .._grouping import inferred
from .._operations import background_calls, stalls, state
from .._operations.listeners import LISTENERS, Listener
from .._operations.node import note_fault
from .._operations.position import current_position
from .._otel.backlog import BACKLOG
from .._support import contained, deferred, faults, interrupts
from . import children, context, default_executor, exits, forks, propagation, sdk, servers, sigterm, threads
from .carriers import celery, channels, mcp, ray, rq, services, spark, unknown_pools

_CARRIERS = [carrier.PATCHES for carrier in (celery, channels, mcp, ray, rq, spark, unknown_pools)]
_has_basics = False


def install_basics() -> None:
    """Register what turns and budgets need even if no library is traced. This happens once, and is never undone."""
    global _has_basics
    if _has_basics:
        return
    _has_basics = True

    forks.register_handlers()
    # Exit handlers run in reverse order, so this one runs after `end_everything`, which `install` registers.
    atexit.register(state.leave_folders)
    faults.fault_hooks.append(_flag_current_totals)
    deferred.periodic_jobs.append(inferred.close_idle)
    deferred.periodic_jobs.append(background_calls.end_unpolled)
    deferred.periodic_jobs.append(stalls.tell_other_processes)
    deferred.periodic_jobs.append(BACKLOG.record)


def install() -> None:
    """Install the hooks that all traced libraries share. A later call only applies the settings that are in force."""
    install_basics()

    if not sdk.SDK_PATCHES.active:
        with contained("keep the turn in the context"):
            context.keep_our_entries()
        sdk.SDK_PATCHES.apply()
        propagation.PATCHES.apply()
        if not is_disabled("threads"):  # The name `spanledger_threads` turns off the patches on queues too.
            threads.PATCHES.apply()
        servers.PATCHES.apply()
        for carrier in _CARRIERS:
            carrier.apply()
        default_executor.PATCHES.apply()
        sdk.keep_exporters_off_the_apps_random_numbers()
        deferred.watch_collector()
        interrupts.set_sdk_log_filters(True)
        atexit.register(exits.end_everything)
        LISTENERS.append(_PROVIDER_LISTENER)

    children.hand_on(state.current().settings)
    services.apply(state.current().settings)
    sdk.find_provider(state.current())
    if _has_a_budget_with_a_key(state.current().settings):
        sdk.KEY_PATCHES.apply()


def uninstall() -> None:
    """End the open inferred turns, undo `install` apart from the basics, and forget the settings."""
    with contained("end open turns"):
        deferred.drain()
        inferred.close_all()

    sdk.SDK_PATCHES.remove()
    sdk.KEY_PATCHES.remove()
    propagation.PATCHES.remove()
    threads.PATCHES.remove()
    servers.PATCHES.remove()
    for carrier in _CARRIERS:
        carrier.remove()
    services.remove()
    default_executor.PATCHES.remove()
    children.take_back()
    deferred.unwatch_collector()
    interrupts.set_sdk_log_filters(False)
    atexit.unregister(exits.end_everything)
    LISTENERS.remove(_PROVIDER_LISTENER)

    with contained("use the budget store"):
        state.current().store.flush()
    state.reset()


def _has_a_budget_with_a_key(settings: Settings) -> bool:
    return any(budget.when or budget.per not in SCOPES_WITHOUT_KEY for budget in settings.budgets)


def _flag_current_totals(decides: bool) -> None:
    """Flag the totals of all the work around a fault that has just been swallowed."""
    note_fault(current_position().ancestors, decides)


class _ProviderListener(Listener):
    """Installs the hooks that have to wait for our first span on a tracer provider."""

    def on_tracer_provider(self, provider: TracerProvider) -> None:
        sdk.end_turns_before_its_exit(provider)
        sigterm.install_in_a_worker()


_PROVIDER_LISTENER = _ProviderListener()
