"""Installs the autostart hook. Python imports this at start-up, because `spanledger run` puts its folder on PYTHONPATH.

Any Python that the app starts finds this folder. So its files use only what old releases understand, and must never
stop such a Python from starting.
"""

import importlib
import os
import sys


def _run_the_hidden_sitecustomize() -> None:
    """Take this folder off the path, and import the `sitecustomize` that Python would have found without it, if any."""
    this_folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != this_folder]

    this_module = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this_module)


if __name__ == "sitecustomize":
    _autostart = importlib.import_module("_spanledger_autostart")
    try:
        _run_the_hidden_sitecustomize()  # This comes first, as it may be what puts spanledger on the path.
    finally:
        _autostart.install()
