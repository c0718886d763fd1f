"""Tells whether OpenTelemetry is called by the app's own code or by a library that it uses."""

import glob
import os
import re
import sys
from functools import cache, lru_cache
from pathlib import Path

_GO_BETWEENS = ("opentelemetry.trace", "opentelemetry.propagat", "spanledger.", "wrapt.")
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}
# A package that the command runs: by `-m shop`, Celery's `-A shop`, or a server's `shop.web:app`.
_NAMED = re.compile(r"(?:^| )(?:-m ?|-A ?|--app[ =])(\w+)| (\w+)[\w.]*:[A-Za-z_]")


def calling_library() -> str | None:
    """Return the name of the library's module that has called OpenTelemetry, or `None` if the app has.

    The app is whatever is not installed, and the installed package that its command runs.
    """
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_GO_BETWEENS):
        frame = frame.f_back
    module = str(frame.f_globals.get("__name__"))
    package = module.partition(".")[0]
    if module == "__main__" or package in _run_packages():
        return None
    return module if is_installed(frame.f_code.co_filename, package) else None


@cache
def _run_packages() -> set[str]:
    script = os.path.basename(sys.argv[0])  # A console script is usually named for its package.
    named = {name for found in _NAMED.findall(" ".join(sys.orig_argv)) for name in found}
    return {*named, script.replace("-", "_")}


@lru_cache(maxsize=256)
def is_installed(file: str, package: str) -> bool:
    """In an environment, or by `pip install --target`, which leaves its metadata beside it."""
    folders = Path(file).parents
    if any(folder.name in _INSTALL_FOLDERS for folder in folders):
        return True
    root = next((folder.parent for folder in folders if folder.name == package), Path(file).parent)
    return any(root.glob(f"{glob.escape(package)}[-_]*.dist-info"))
