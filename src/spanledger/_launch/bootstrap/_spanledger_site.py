"""Traces a Python that a traced process has started, whatever its PYTHONPATH.

It is installed beside `spanledger.pth`, which imports it only under our variable. An editable install copies both.

PYTEST_DONT_REWRITE: or pytest would warn that a module of a package with a plugin was imported before it.
"""

import os
import site
import sys

_AUTOSTART = "_spanledger_autostart"
_run_sitecustomize = site.execsitecustomize


def _start_after_sitecustomize() -> None:
    """Wait for the end of Python's start-up, as later `.pth` files and `sitecustomize` may add to the path."""
    site.execsitecustomize = _run_sitecustomize
    _run_sitecustomize()
    # `spanledger run` and `opentelemetry-instrument` each have a `sitecustomize` that does this work.
    if _AUTOSTART in sys.modules or "spanledger._instrument" in sys.modules:
        return
    from importlib.util import find_spec

    spec = find_spec("spanledger")
    if spec is None or spec.origin is None:
        return
    folder = os.path.join(os.path.dirname(spec.origin), "_launch", "bootstrap")
    sys.path.insert(0, folder)
    try:
        autostart = __import__(_AUTOSTART)
    except ImportError:  # An error here would stop Python. The app may have a module of its own by our name.
        return
    finally:
        sys.path.remove(folder)
    autostart.install()


site.execsitecustomize = _start_after_sitecustomize
