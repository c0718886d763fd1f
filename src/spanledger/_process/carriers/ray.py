"""Carries a turn to Ray's tasks and actors, and the settings to the workers of a standing cluster.

A ticket goes with each task as one more keyword argument, which `ray_worker.py` takes out again.
"""

import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from ..._patching import Arguments, Keywords, Patches, Wrapper, argument, with_argument
from ..._recorder.handoffs import HANDING_OFF, SentWork
from ..._support import Target
from . import driver_settings, engines, ray_worker
from .pools import may_start_workers

_SIGNATURE = "ray._common.signature"
_NODES_CHECK_S = 30
_SENT_ATTRIBUTE = "_spanledger_sent"  # The thread that executes a dataset has its starter's `SentWork` here.
# Any other field of a runtime environment can choose a Python that lacks spanledger.
_FIELDS_THAT_KEEP_THE_PYTHON = {"env_vars", "working_dir", "py_modules", "worker_process_setup_hook", "config"}
# Ray Data's actors only keep its books, and nobody waits for them. The exceptions are those of its operators.
_DATA = "ray.data."
_DATA_OPERATORS = "ray.data._internal.execution.operators."


class _Cluster:
    """What this process knows of the cluster that it is connected to."""

    has_known_workers = False  # whether each worker is a traced descendant of the driver
    next_nodes_check: float | None = None  # None unless this is the driver of a standing cluster

    def note_runtime_env(self, runtime_env: Mapping[str, Any] | None) -> None:
        if runtime_env and not _FIELDS_THAT_KEEP_THE_PYTHON.issuperset(runtime_env):
            self.has_known_workers = False

    def check_nodes(self) -> None:
        """Warn if the cluster has other machines. It can grow, so this is repeated now and then."""
        if self.next_nodes_check is None or time.monotonic() < self.next_nodes_check:
            return
        self.next_nodes_check = time.monotonic() + _NODES_CHECK_S

        for node in sys.modules["ray"].nodes():
            is_here = node["NodeManagerHostname"] == socket.gethostname() and os.path.exists(node["RayletSocketName"])
            if node["Alive"] and not is_here:
                self.next_nodes_check = None
                engines.warn_of_other_machines("Ray")


_cluster = _Cluster()


class _TaskKeywords(dict[str, Any]):
    """The keyword arguments of a task that is to get a ticket when Ray flattens them, after it has checked them."""

    was_flattened = False
    sent: SentWork | None = None

    def __bool__(self) -> bool:
        return True  # Ray would not flatten the arguments of a task that has none.


def _connect(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    """Wrap the step by which a driver or a worker joins its cluster."""
    with HANDING_OFF:
        ray = sys.modules["ray"]
        _cluster.next_nodes_check = None
        if kwargs["mode"] == ray.SCRIPT_MODE:
            _set_up_driver(argument(args, kwargs, 0, "node"), kwargs["job_config"])
        elif kwargs["mode"] == ray.WORKER_MODE:
            _cluster.has_known_workers = driver_settings.VARIABLE not in os.environ
            driver_settings.keep_adopted()
            ray_worker.serve_tasks(ray._private.function_manager.FunctionActorManager, sys.modules[_SIGNATURE])
    return may_start_workers(wrapped, None, args, kwargs)


def _set_up_driver(node: Any, job_config: Any) -> None:
    """Add our variables to the job's runtime environment, unless its workers will inherit them from this process."""
    runtime_env = job_config.runtime_env or {}
    has_started_the_cluster = bool(node.all_processes)
    _cluster.has_known_workers = has_started_the_cluster
    _cluster.note_runtime_env(runtime_env)
    if has_started_the_cluster:
        return

    _cluster.next_nodes_check = 0
    env_vars = {**(runtime_env.get("env_vars") or {}), **driver_settings.for_workers()}
    job_config.set_runtime_env({**runtime_env, "env_vars": env_vars})


def _submitting(position: int, takes_ticket: Callable[[Any, Arguments, Keywords], bool | None]) -> Wrapper:
    """Return the wrapper for a method that submits a task, whose keyword arguments it has at `position`.

    `takes_ticket` returns None for a task that can call no model, and False for one that cannot be tied to a turn.
    """

    def submit(wrapped: Any, owner: Any, args: Arguments, kwargs: Keywords) -> Any:
        keywords = None
        with HANDING_OFF:
            _cluster.note_runtime_env(kwargs.get("runtime_env"))
            given = argument(args, kwargs, position, "kwargs")
            can_carry = takes_ticket(owner, args, kwargs)
            if can_carry is False:
                engines.note_task_without_ticket()
            elif can_carry and not isinstance(given, _TaskKeywords):  # One of these methods calls itself.
                keywords = _TaskKeywords(given or {})

        if keywords is None:
            return wrapped(*args, **kwargs)

        args, kwargs = with_argument(args, kwargs, position, "kwargs", keywords)
        result = wrapped(*args, **kwargs)
        with HANDING_OFF:
            _note_submitted(keywords, may_be_skipped=bool(kwargs.get("get_if_exists")))
        return result

    return submit


def _note_submitted(keywords: _TaskKeywords, *, may_be_skipped: bool) -> None:
    if keywords.sent and not _cluster.has_known_workers:
        keywords.sent.await_callee()
    elif not (keywords.was_flattened or may_be_skipped):  # A decorator may have copied the keywords.
        engines.note_task_without_ticket()
    _cluster.check_nodes()


def _flatten_args(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    flattened = wrapped(*args, **kwargs)
    keywords = argument(args, kwargs, 2, "kwargs")
    if isinstance(keywords, _TaskKeywords):
        with HANDING_OFF:
            keywords.was_flattened = True
            sent = engines.send_task(to_known_worker=_cluster.has_known_workers)
            keywords.sent = sent or getattr(threading.current_thread(), _SENT_ATTRIBUTE, None)
            if keywords.sent:
                ticket = ray_worker.PickledTicket(keywords.sent.ticket.to_text(), _SIGNATURE)
                flattened += [ray_worker.KEYWORD, ticket]
    return flattened


def _execute_dataset(wrapped: Any, executor: object, args: Arguments, kwargs: Keywords) -> Any:
    """Give Ray Data's thread a ticket. It inherits the context, but a hand-written loop's turn is not in that."""
    with HANDING_OFF:
        setattr(executor, _SENT_ATTRIBUTE, engines.send_task(to_known_worker=_cluster.has_known_workers))
    return wrapped(*args, **kwargs)


def _function_takes_ticket(function: Any, args: Arguments, kwargs: Keywords) -> bool | None:
    return None if function._is_cross_language else True


def _class_takes_ticket(actor_class: Any, args: Arguments, kwargs: Keywords) -> bool | None:
    metadata = actor_class.__ray_metadata__
    if metadata.is_cross_language or _keeps_books(metadata.modified_class.__module__):
        return None
    _cluster.note_runtime_env(actor_class._default_options.get("runtime_env"))
    return True


def _method_takes_ticket(handle: Any, args: Arguments, kwargs: Keywords) -> bool | None:
    if handle._ray_is_cross_language or _keeps_books(handle._ray_actor_creation_function_descriptor.module_name):
        return None

    method = argument(args, kwargs, 0, "method_name")
    if method == "__ray_call__":  # A compiled graph runs one such task for all its callers.
        return False
    return None if method.startswith("__ray_") else True


def _keeps_books(module: str) -> bool:
    return module.startswith(_DATA) and not module.startswith(_DATA_OPERATORS)


def _target(module: str, names: str, lost: str = "the calls of Ray's tasks are outside their turn") -> Target:
    return Target(module, names, lost, package="ray")


# Ray has no public hook for a task. It has one for a job, `RAY_RUNTIME_ENV_HOOK`, but skips that under `uv run`, and
# lets its result replace the runtime environment of a `JobConfig`. By `connect`, the app's own hook has had its turn.
PATCHES = Patches({
    _target("ray._private.worker", "connect", "Ray's workers are not traced"): _connect,
    _target("ray._private.services", "start_ray_process"): may_start_workers,
    _target("ray.remote_function", "RemoteFunction._remote"): _submitting(1, _function_takes_ticket),
    _target("ray.actor", "ActorClass._remote"): _submitting(1, _class_takes_ticket),
    _target("ray.actor", "ActorHandle._actor_method_call"): _submitting(2, _method_takes_ticket),
    _target(_SIGNATURE, "flatten_args"): _flatten_args,
    _target("ray.data._internal.execution.streaming_executor", "StreamingExecutor.execute"): _execute_dataset,
    _target("ray.util.client.worker", "Worker.call_remote"): engines.sending_without_ticket,
})  # fmt: skip
