"""Tells whether OpenTelemetry is called by the app's own code or by a library that it uses."""

import glob
import os
import re
import sys
from functools import cache, lru_cache
from pathlib import Path

from .stack import frame_outside

# The modules whose frames stand between OpenTelemetry's caller and our code.
_INTERMEDIATE_MODULES = ("opentelemetry.trace", "opentelemetry.propagat", "spanledger.", "wrapt.")
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}
# A command names the package that it runs by `-m shop`, by Celery's `-A shop`, or by a server's `shop.web:app`.
_PACKAGE_IN_COMMAND = re.compile(r"(?:^| )(?:-m ?|-A ?|--app[ =])(\w+)| (\w+)[\w.]*:[A-Za-z_]")


def calling_library() -> str | None:
    """Return the name of the library's module that has called OpenTelemetry, or `None` if the app has.

    The app is all code that is not installed, and also the installed package that the process's command runs.
    """
    frame = frame_outside(_INTERMEDIATE_MODULES)
    module = str(frame.f_globals.get("__name__"))
    package = module.partition(".")[0]
    if module == "__main__" or package in _packages_in_command():
        return None
    if is_installed(frame.f_code.co_filename, package):
        return module
    return None


@cache
def _packages_in_command() -> set[str]:
    """Return the names of the packages that this process's command line seems to run."""
    script = os.path.basename(sys.argv[0])  # A console script is usually named for its package.
    packages = {script.replace("-", "_")}
    command = " ".join(sys.orig_argv)
    for groups in _PACKAGE_IN_COMMAND.findall(command):
        packages.update(groups)
    return packages


@lru_cache(maxsize=256)
def is_installed(file: str, package: str) -> bool:
    """Return whether a top-level package's file was installed, in an environment or by `pip install --target`."""
    folders = Path(file).parents
    if any(folder.name in _INSTALL_FOLDERS for folder in folders):
        return True

    # `pip install --target` leaves the package's metadata beside the package.
    root = Path(file).parent
    for folder in folders:
        if folder.name == package:
            root = folder.parent
            break
    metadata_folders = root.glob(f"{glob.escape(package)}[-_]*.dist-info")
    return any(metadata_folders)
