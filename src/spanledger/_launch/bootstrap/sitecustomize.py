"""Python imports this at start-up, because `spanledger run` puts its directory on PYTHONPATH.

Any Python that the app starts finds it, so this directory keeps to what old releases understand, and must not stop one.
"""

import importlib
import os
import sys


def _run_the_one_that_this_hides() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    _autostart = importlib.import_module("_spanledger_autostart")
    try:
        _run_the_one_that_this_hides()  # first, as it may be what puts spanledger on the path
    finally:
        _autostart.install()
