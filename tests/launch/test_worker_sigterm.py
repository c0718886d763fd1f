"""SIGTERM in multiprocessing's workers, whose parent sends it once and then waits for as long as it takes."""

import signal

import pytest
from cli_apps import app, named, run, spans_in

pytestmark = pytest.mark.slow

# The worker runs `work`, and its parent prints how it ended.
PARENT = """
if __name__ == "__main__":
    import multiprocessing, sys
    worker = multiprocessing.get_context(sys.argv[1]).Process(target=work)
    worker.start()
    worker.join(30)
    print(worker.exitcode)
    worker.kill()
"""

# Taken by another thread, the signal does not interrupt the main one: as when it comes just before a wait begins.
UNNOTICED = """
import signal, threading

def wait_through_sigterm():
    threading.Timer(0.2, signal.raise_signal, [signal.SIGTERM]).start()
    threading.Event().wait()
"""


def printed(tmp_path, source, method="fork"):
    ended = run("--quiet", "--out", tmp_path / "t", *app(tmp_path, UNNOTICED, source, PARENT), method)
    assert (ended.code, ended.err) == (0, "")
    return ended.out.split()


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_sigterm_that_interrupts_no_wait_still_ends_the_worker_and_its_turn(tmp_path, method):
    source = """
        import spanledger

        def work():
            with spanledger.turn("open"):
                wait_through_sigterm()
    """
    assert printed(tmp_path, source, method) == [str(-signal.SIGTERM)]
    assert named(spans_in(tmp_path / "t"), "invoke_agent open")["error.type"] == "shutdown"


def test_a_worker_can_borrow_the_wakeup_descriptor_and_the_handler(tmp_path):
    source = """
        import os, pickle

        def work():
            assert pickle.loads(pickle.dumps(signal.set_wakeup_fd)) is signal.set_wakeup_fd
            heard, own = os.pipe2(os.O_NONBLOCK)
            print(signal.set_wakeup_fd(own))
            signal.signal(signal.SIGTERM, lambda *_: None)
            signal.raise_signal(signal.SIGTERM)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            print(*os.read(heard, 9), signal.set_wakeup_fd(-1) == own, flush=True)
            wait_through_sigterm()
    """
    assert printed(tmp_path, source) == ["-1", str(signal.SIGTERM.value), "True", str(-signal.SIGTERM)]


def test_a_sigterm_that_the_worker_has_handled_is_not_repeated_when_it_restores_the_default(tmp_path):
    source = """
        import time

        def work():
            signal.signal(signal.SIGTERM, lambda *_: signal.signal(signal.SIGTERM, signal.SIG_DFL))
            signal.raise_signal(signal.SIGTERM)
            time.sleep(0.3)
    """
    assert printed(tmp_path, source) == ["0"]


def test_a_worker_can_block_sigterm_and_wait_for_it(tmp_path):
    source = """
        import os, time

        def work():
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.3)
            print(signal.sigwait({signal.SIGTERM}).name, flush=True)
    """
    assert printed(tmp_path, source) == ["SIGTERM", "0"]


def test_the_sigterm_of_a_workers_own_child_leaves_the_worker_alive(tmp_path):
    source = """
        import os, time, warnings

        def work():
            warnings.simplefilter("ignore", DeprecationWarning)
            if not (child := os.fork()):
                signal.raise_signal(signal.SIGTERM)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            time.sleep(0.3)
    """
    assert printed(tmp_path, source) == [str(-signal.SIGTERM), "0"]


def test_a_child_forked_while_its_parent_handles_sigterm_can_still_be_terminated(tmp_path):
    source = """
        import os, spanledger, warnings
        from opentelemetry import trace
        from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

        class Forking(SpanProcessor):
            def force_flush(self, timeout_millis=0):
                if os.getpid() == worker_id:
                    if not (child := os.fork()):
                        signal.raise_signal(signal.SIGTERM)
                        os._exit(0)
                    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
                return True

        def work():
            global worker_id
            worker_id, provider = os.getpid(), TracerProvider()
            warnings.simplefilter("ignore", DeprecationWarning)
            provider.add_span_processor(Forking())
            trace.set_tracer_provider(provider)
            with spanledger.turn("open"):
                wait_through_sigterm()
    """
    assert printed(tmp_path, source) == [str(-signal.SIGTERM)] * 2
