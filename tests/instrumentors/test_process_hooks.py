"""What spanledger hooks in a process, when it does so, and what can be turned off."""

import os

import pytest
from cli_apps import WAYS, app, plainly, start_in

pytestmark = pytest.mark.slow

RECORDING = """
    import atexit, os
    registered = []

    def recording(register):
        def record(*args, **kwargs):
            handlers = [*args, *kwargs.values()]
            ours = [each for each in handlers if str(getattr(each, "__module__", "")).startswith("spanledger")]
            registered.extend(each.__name__ for each in ours)
            return register(*args, **kwargs)
        return record

    atexit.register = recording(atexit.register)
    os.register_at_fork = recording(os.register_at_fork)
"""


@pytest.mark.parametrize("way", WAYS)
def test_the_thread_patches_can_be_turned_off_by_name(way, tmp_path, provider):
    source = """
        import threading
        with spanledger.turn() as turn:
            calls(1)
            thread = threading.Thread(target=calls, args=[1])
            thread.start()
            thread.join()
        print(turn.report.usage.model_calls, hasattr(vars(threading.Thread)["start"], "_self_wrapper"))
    """
    env = {"OTEL_PYTHON_DISABLED_INSTRUMENTATIONS": "spanledger_threads"}
    ended = start_in(way, tmp_path, {"model_calls": 9}, source, env=env)
    assert ended.out == "1 False\n", ended.err
    assert len(provider.bill) == 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs forks")
@pytest.mark.parametrize(
    "first_use",
    [
        "spanledger.turn",
        "spanledger.instrumentors.OpenAIInstrumentor().instrument()",
        "spanledger.asgi.BudgetMiddleware(print)",
    ],
)
def test_fork_and_exit_handlers_wait_for_the_first_use_and_are_registered_once(first_use, tmp_path):
    source = f"""
        import spanledger.asgi, spanledger.instrumentors, spanledger._launch.start
        from spanledger._support import deferred, faults
        assert not deferred.periodic_jobs and not faults.fault_hooks
        assert len(registered) == 1, registered  # This is the exit handler that closes SQLite's connections.

        {first_use}
        assert deferred.periodic_jobs and faults.fault_hooks
        basics = "close_all", "share_budgets", "leave_folders"
        print(*[name for name in registered if name in basics])

        spanledger.uninstrument()
        spanledger.instrument()
        print(*[name for name in registered if name in basics])
    """
    ended = plainly(*app(tmp_path, RECORDING, source))
    assert ended.out.splitlines() == ["close_all share_budgets leave_folders"] * 2, ended.err
