"""Carries a turn to Spark's Python workers, in a local property, and the settings in their environment.

Spark gives each task the local properties of the thread that began its job. So a job is for the turn that runs the
action, whichever turn has built the RDD or the UDF.
"""

import gc
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from ..._operations import state
from ..._patching import Arguments, Keywords, Patches, argument
from ..._recorder.handoffs import HANDING_OFF, SERVING, SentWork
from ..._support import Target
from ..programs import runs_own_python
from . import driver_settings, engines
from .engines import Task
from .pools import may_start_workers

PROPERTY = "spanledger.handoff"


class _Driver:
    """A `SparkContext` that has sent a Python function to its workers, so that any job may now call a model."""

    def __init__(self, context: Any) -> None:
        self.context = context
        self.settings = state.current().settings
        context.environment.update(driver_settings.for_workers())

        self._is_local = context.master == "local" or context.master.startswith("local[")
        self._has_known_workers = self._is_local and runs_own_python(context.pythonExec, os.environ, None)
        self._scheduler = context._jsc.sc().dagScheduler()
        self._has_other_machines = False
        # The work that each thread of the JVM has as its property, by our connection to that thread.
        self._sent: weakref.WeakKeyDictionary[object, SentWork | None] = weakref.WeakKeyDictionary()

    @property
    def is_stopped(self) -> bool:
        return self.context._jsc is None

    def before_call(self) -> tuple[SentWork | None, int] | None:
        """Give this thread's jobs the caller's ticket. Return what `after_call` needs, or None if it has no work."""
        client = self.context._gateway._gateway_client
        if not hasattr(client, "get_thread_connection"):  # With PYSPARK_PIN_THREAD off, threads share properties.
            engines.note_task_without_ticket()
            return None

        sent = engines.send_task(to_known_worker=self._has_known_workers)
        connection = client.get_thread_connection()
        if connection is not None and connection in self._sent and _is_same_work(sent, self._sent[connection]):
            sent = self._sent[connection]
        else:
            self.context.setLocalProperty(PROPERTY, sent.ticket.to_text() if sent else None)
            self._sent[client.get_thread_connection()] = sent

        if self._has_known_workers:
            return None
        return sent, self._scheduler.numTotalJobs()

    def after_call(self, sent: SentWork | None, jobs_before: int) -> None:
        """Expect word from the workers, if the call has run a job."""
        if self._scheduler.numTotalJobs() == jobs_before:
            return
        if sent:
            sent.await_callee()

        # All the tasks of a job have one ticket, so those on this machine would acknowledge it for the others.
        if self._finds_other_machines() and not engines.has_redis():
            engines.note_task_without_ticket()

    def _finds_other_machines(self) -> bool:
        """Return whether the app has had an executor on another host than the driver's, and warn of that."""
        if not (self._is_local or self._has_other_machines):
            executors = self.context._jsc.sc().statusTracker().getExecutorInfos()  # The driver is among them.
            self._has_other_machines = len({executor.host() for executor in executors}) > 1
            if self._has_other_machines:
                engines.warn_of_other_machines("Spark")
        return self._has_other_machines


def _is_same_work(one: SentWork | None, other: SentWork | None) -> bool:
    """Return whether two tickets differ only in their serials, so that the earlier can serve again."""
    if one is None or other is None:
        return one is other
    return one.ticket._replace(serial=0) == other.ticket._replace(serial=0)


class _ThreadState(threading.local):
    is_in_our_call = False


_this_thread = _ThreadState()
_driver: _Driver | None = None
_task: Task | None = None  # A worker runs one task at a time.


@contextmanager
def _calling_the_jvm() -> Iterator[None]:
    """Guard our own calls of the JVM, which `_call_jvm` lets pass. If the JVM is gone, the app's call will say so."""
    _this_thread.is_in_our_call = True
    try:
        with HANDING_OFF, suppress(sys.modules["py4j.protocol"].Py4JNetworkError, ConnectionError):
            yield
    finally:
        _this_thread.is_in_our_call = False


def _prepare_function(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    """Wrap the step that pickles an RDD's function or a UDF, and reads the environment for its workers."""
    global _driver
    with _calling_the_jvm():
        context = argument(args, kwargs, 0, "sc")
        if _driver is None or _driver.context is not context or _driver.settings is not state.current().settings:
            _driver = _Driver(context)
    return wrapped(*args, **kwargs)


def _call_jvm(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    """Wrap every call of a Java method, as PySpark has no one place that all its actions pass."""
    driver = _driver
    if driver is None or _this_thread.is_in_our_call or driver.is_stopped:
        return wrapped(*args, **kwargs)

    pending = None
    with _calling_the_jvm():
        pending = driver.before_call()
    try:
        return wrapped(*args, **kwargs)
    finally:
        if pending is not None:
            with _calling_the_jvm():
                driver.after_call(*pending)


def _begin_task(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    """Wrap the step in which a worker unpickles a function. A task has one for each of its UDFs."""
    global _task
    with SERVING:
        task_context = sys.modules["pyspark"].TaskContext.get()
        if _task is None and task_context is not None:
            _set_up_worker()
            _task = Task(task_context.getLocalProperty(PROPERTY))
            _task.__enter__()
    return wrapped(*args, **kwargs)


@cache
def _set_up_worker() -> None:
    """Prepare this worker, once, before its first task."""
    driver_settings.keep_adopted()
    gc.freeze()  # Spark runs a full garbage collection after each task, which our modules would slow down.


def _end_task(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    """Wrap a step by which a worker tells the JVM that its task has ended, after which it may be killed."""
    global _task
    task = _task
    _task = None
    if task is not None:
        with SERVING:
            task.__exit__()
            task.finish()
    return wrapped(*args, **kwargs)


def _target(module: str, names: str, since: str = "0", until: str | None = None) -> Target:
    return Target(module, names, "the calls of Spark's tasks are outside their turn", since, until, "pyspark")


# Local properties and `TaskContext` are public. Spark has no hook in Python before an action, or around a task.
PATCHES = Patches({
    _target("pyspark.java_gateway", "launch_gateway"): may_start_workers,
    _target("pyspark.rdd", "_prepare_for_python_RDD", until="4"): _prepare_function,
    _target("pyspark.core.rdd", "_prepare_for_python_RDD", since="4"): _prepare_function,
    _target("py4j.java_gateway", "JavaMember.__call__"): _call_jvm,
    _target("pyspark.worker", "read_command"): _begin_task,
    _target("pyspark.worker", "report_times"): _end_task,
    _target("pyspark.worker", "write_with_length", until="4"): _end_task,  # It writes nothing but a task's error.
    _target("pyspark.worker", "handle_worker_exception", since="4"): _end_task,
    _target("pyspark.sql.connect.expressions", "PythonUDF.to_plan", since="3.4"): engines.sending_without_ticket,
})  # fmt: skip
