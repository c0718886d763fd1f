"""Notices when the app reaches a model host by a way that we do not read. This only warns, and never refuses.

`hosts.py` knows which hosts serve models. `sockets.py` finds the connections to them, and `writes.py` watches what is
sent on those. gRPC and libcurl have sockets of their own, so `grpc.py` and `curl.py` watch their Python objects.

Python's audit events would show connections with no patch. But a hook cannot be removed, and is also called for every
`id()` and `sys._getframe()` in the process, which makes `copy.deepcopy` more than twice as slow. Nor do the events show
whether anything was sent, or the host behind a proxy.
"""

from ..._patching import Patches
from ..._recorder import unseen as recorder
from . import curl, grpc, sockets, writes

_PATCHES = (Patches(sockets.PATCHES), Patches(grpc.PATCHES), Patches(curl.PATCHES))


def watch() -> None:
    """Begin to watch. A second call does nothing."""
    if recorder.is_watching():
        return

    recorder.start_watching()
    sockets.make_patchable()
    curl.make_patchable()
    for patches in _PATCHES:
        patches.apply()


def stop_watching() -> None:
    """Remove the patches, and forget all connections and hosts."""
    for patches in _PATCHES:
        patches.remove()
    curl.restore()
    sockets.forget_lookups()
    writes.forget_all()
    recorder.stop_watching()
