import importlib
import sys
import textwrap

import pytest
from agent_apps import LOOP


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Return a function that writes a module of the app's, with `LOOP` at its top. The module is not imported."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    written = []

    def write_module(source, name="shop"):
        (tmp_path / f"{name}.py").write_text(LOOP + textwrap.dedent(source))
        importlib.invalidate_caches()
        written.append(name)

    yield write_module
    for name in written:
        sys.modules.pop(name, None)


@pytest.fixture
def shop(write, provider, traces):
    """Return a function that traces `run` in the module `shop` by a row, and then writes and imports that module."""

    def load(source, run="run", **row):
        traces.instrument(agents=[{"run": f"shop:{run}", **row}])
        write(source)
        return importlib.import_module("shop")

    return load
