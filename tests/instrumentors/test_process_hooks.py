"""What spanledger hooks in a process, when it does so, and what can be turned off."""

import pytest
from cli_apps import WAYS, start_in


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
