"""A release of a library that lacks something which we patch or read. The app runs, and the user is told."""

import importlib
import shutil
import sys
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

import pytest
from cli_apps import SPANLEDGER, finish, started

from spanledger._instrument import LIBRARIES
from spanledger._patching import Patches
from spanledger._process.sdk import SDK_PATCHES
from spanledger._support.targets import Target, describe_loss, find_gone

ALL_PATCHES = [SDK_PATCHES, *(patches for library in LIBRARIES for patches in library.patches)]


def doubled(wrapped, instance, args, kwargs):
    return 2 * wrapped(*args, **kwargs)


@pytest.fixture
def shop(tmp_path, monkeypatch):
    """Release 2.0 of a library that has not been imported."""
    files = {
        "shop/__init__.py": "",
        "shop/base.py": "class Base:\n    def inherited(self): return 1",
        "shop/till.py": "from .base import Base\nclass Till(Base):\n    def total(self): return 21",
        "shop-2.0.dist-info/METADATA": "Name: shop\nVersion: 2.0",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "shop"]:
        del sys.modules[name]


def test_an_apps_own_package_with_a_frameworks_name_is_left_alone(shop, caplog):
    patches = Patches({Target("shop.till", "Till.total Till.add", "x", package="another-shop"): doubled})
    patches.apply()
    assert (importlib.import_module("shop.till").Till().total(), caplog.messages) == (21, [])
    patches.remove()


def warnings_of(caplog):
    return [record.getMessage().removeprefix("spanledger: ").partition(". Is its")[0] for record in caplog.records]


@pytest.mark.parametrize(
    ("files_in_front", "warnings"),
    [
        (["shop.py"], []),
        (["shop/__init__.py", "shop/cart.py"], []),
        (["shop/__init__.py", "shop/cart.py", "shop/door.py"], ["the module shop.safe is gone, so x"]),
        ([], ["the module shop.safe is gone, so x", "the module shop.door is gone, so x"]),
    ],
    ids=["the app's module", "the app's package", "a copy of the library", "the library"],
)
def test_what_hides_an_installed_library_is_warned_of_only_if_it_is_like_it(
    files_in_front, warnings, shop, tmp_path_factory, monkeypatch, caplog
):
    folder = tmp_path_factory.mktemp("app")
    for name in files_in_front:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    monkeypatch.syspath_prepend(folder)

    patches = Patches({Target(module, "open", "x", package="shop"): doubled for module in ("shop.safe", "shop.door")})
    patches.apply()
    importlib.import_module("shop")
    patches.remove()
    assert warnings_of(caplog) == warnings


@pytest.mark.parametrize(
    ("target", "warnings"),
    [
        (Target("shop.till", "Till.add", "sums are lost"), ["shop.till has no Till.add, so sums are lost"]),
        (Target("shop.till", "Safe.add Safe.aadd", "x"), ["shop.till has no Safe.add, Safe.aadd, so x"]),
        (Target("shop.safe", "Safe.add", "x"), ["the module shop.safe is gone, so x"]),
        (Target("shop.vault.safe", "add", "x"), ["the module shop.vault.safe is gone, so x"]),
        (Target("shop.till", "Till.add", "x", since="2.0"), ["shop.till has no Till.add, so x"]),
        (Target("shop.till", "Till.add", "x", since="2.1"), []),
        (Target("shop.safe", "Safe.add", "x", until="2.0"), []),
        (Target("shop.till", "Till.inherited", "x"), []),
    ],
)
def test_what_the_release_should_have_warns_once_and_the_rest_is_patched(target, warnings, shop, caplog):
    patches = Patches({target: doubled, Target("shop.till", "Till.total", "totals are lost"): doubled})
    found = describe_loss(target.module, find_gone(target.module, dict.fromkeys(target.names.split(), target)))
    patches.apply()
    patches.apply()
    assert importlib.import_module("shop.till").Till().total() == 42
    patches.remove()
    assert warnings_of(caplog) == warnings == [*filter(None, [found])]


def test_a_library_that_is_not_imported_gives_no_warning(shop, caplog):
    patches = Patches({Target("shop.safe", "Safe.add", "x"): doubled, Target("absent.till", "add", "x"): doubled})
    patches.apply()
    patches.remove()
    assert warnings_of(caplog) == []
    assert "shop" not in sys.modules


def test_an_attribute_that_is_gone_reads_as_none_and_warns(shop, caplog):
    till = importlib.import_module("shop.till").Till()
    assert Target("shop.till", "Till.total", "x").read(till)() == 21
    assert Target("shop.till", "Till._drawer", "cash is lost").read(till) is None
    assert warnings_of(caplog) == ["shop.till has no Till._drawer, so cash is lost"]


@pytest.mark.integration
def test_the_installed_releases_have_every_target():
    modules = [module for patches in ALL_PATCHES for module in patches.targets.items()]
    assert len(modules) > 20
    assert [loss for module, targets in modules if (loss := describe_loss(module, find_gone(module, targets)))] == []


@pytest.fixture
def changed_langchain(tmp_path):
    """The environment in which `langchain` has renamed one module, and one function in another."""
    if not list(distributions(name="langchain")):
        pytest.skip("LangChain is not installed")
    shutil.copytree(Path(find_spec("langchain").origin).parent, tmp_path / "langchain")
    middleware = tmp_path / "langchain" / "agents" / "middleware"
    for path in (tmp_path / "langchain").rglob("*.py"):
        text = path.read_text("utf-8").replace("human_in_the_loop", "approval")
        path.write_text(text.replace("_build_limit_exceeded_message", "_message"), "utf-8")
    (middleware / "human_in_the_loop.py").rename(middleware / "approval.py")
    return {"PYTHONPATH": str(tmp_path)}


LOSSES = [
    "the module langchain.agents.middleware.human_in_the_loop is gone, so a rejected tool call is not shown as one",
    "langchain.agents.middleware.model_call_limit has no _build_limit_exceeded_message, so a run that is stopped by a "
    "limit may look completed",
]


@pytest.mark.slow
def test_an_app_on_a_changed_library_runs_and_is_told_what_is_lost(changed_langchain):
    app = "import spanledger; spanledger.instrument(); import langchain.agents.middleware; print('ran')"
    with started(sys.executable, "-c", app, env=changed_langchain) as process:
        ended = finish(process)
    assert (ended.code, ended.out) == (0, "ran\n")
    assert ended.err.splitlines() == [f"spanledger: {loss}. Is its version a supported one?" for loss in LOSSES]


@pytest.mark.slow
def test_check_has_a_line_for_each_loss(changed_langchain):
    with started(SPANLEDGER, "check", env=changed_langchain) as process:
        lines = [line.strip() for line in finish(process).out.splitlines()]
    assert sorted(line for line in lines if ", so a r" in line) == sorted(LOSSES)
