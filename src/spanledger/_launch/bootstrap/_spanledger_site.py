"""Installs the autostart hook in a Python that a traced process has started, whatever its PYTHONPATH.

This module is installed beside `spanledger.pth`, which imports it only if `_SPANLEDGER_FAMILY` is set. An editable
install makes copies of both files.

PYTEST_DONT_REWRITE: or pytest would warn that a module of a package with a plugin was imported before it.
"""

import os
import site
import sys

_AUTOSTART = "_spanledger_autostart"
_run_sitecustomize = site.execsitecustomize


def _start_after_sitecustomize() -> None:
    """Run `sitecustomize` as Python would, and then install the hook.

    We wait for this last step of Python's start-up, as later `.pth` files and `sitecustomize` may add to the path.
    """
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
    except ImportError:  # The app may have a module of its own named `spanledger`, and an error here would stop Python.
        return
    finally:
        sys.path.remove(folder)
    autostart.install()


site.execsitecustomize = _start_after_sitecustomize
