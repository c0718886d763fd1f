"""Keeps our warnings out of output that the app captures, and has `spanledger run` print them instead.

An agent's shell tool hands a child's stderr to a model. Where an app has set up no logging, Python would write our
warnings there.
"""

import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from .._support import start_daemon
from .channel import Channel, identity_of
from .shared_file import SharedFile

MAX_BYTES = 1 << 20
_POLL_S = 1
_PREFIX = "spanledger: "

ONCE_IN_A_RUN = logging.getLogger("spanledger.export")
"""The logger of warnings that every process of a run would repeat. They all go to the command, which says each once."""


def divert(channel: Channel, is_exporting: Callable[[], bool]) -> None:
    """Send this process's warnings to the command whenever its stderr is not the command's own.

    This runs in each of the app's processes. `is_exporting` says whether we have started exporters, in which case
    OpenTelemetry's warnings count as ours too.
    """
    file = SharedFile(channel.notices, limit=MAX_BYTES)

    def may_print(record: logging.LogRecord) -> bool:
        package = record.name.partition(".")[0]
        is_ours = package == "spanledger" or (package == "opentelemetry" and is_exporting())
        if not is_ours:
            return True
        if record.name != ONCE_IN_A_RUN.name and identity_of(sys.stderr) == channel.stderr:
            return True

        message = record.getMessage().removeprefix(_PREFIX)
        line = " ".join(message.splitlines())
        try:
            file.append(f"{line}\n".encode(errors="replace"))
        except OSError:  # This process has outlived the command.
            return True
        return False

    if logging.lastResort is not None:
        logging.lastResort.addFilter(may_print)


@contextmanager
def relayed(channel: Channel, say: Callable[[str], None]) -> Iterator[None]:
    """Pass each distinct notice to `say`, soon after it comes and at the latest as the block ends.

    This runs in the command's own process.
    """
    said: set[str] = set()
    lock = threading.Lock()
    ended = threading.Event()
    position = 0

    def say_new_notices() -> None:
        nonlocal position
        with lock, suppress(OSError), channel.notices.open("rb") as file:
            file.seek(position)
            for line in file.read().decode(errors="replace").splitlines():
                if line not in said:
                    said.add(line)
                    say(line)
            position = file.tell()

    def watch() -> None:
        while not ended.wait(_POLL_S):
            say_new_notices()

    start_daemon(watch, "spanledger-notices")
    try:
        yield
    finally:
        ended.set()
        say_new_notices()
