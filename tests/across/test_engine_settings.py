"""What the carriers for Ray and Spark do without an engine: pack the settings, and flush after a task."""

import json
import os
import sys

import pytest
from budget_redis import RedisServer
from cli_apps import CALLS, app, run

import spanledger
from spanledger._config import defaults, handing_on, portable
from spanledger._config.loading import load
from spanledger._config.settings import Settings
from spanledger._launch.totals import RunTotal
from spanledger._process import exits
from spanledger._process.carriers import driver_settings, engines
from spanledger._process.carriers.driver_settings import DriverSettings

FILE = """
on_exhausted = "stop"
max_wait = 5
planned_rounds = 2
prices = { "my-model" = { input_mtok = 2.50, output_mtok = 10 } }
store = { url = "redis://127.0.0.1:1/0", namespace = "staging", on_outage = "refuse" }
budget = [{ cost_usd = 0.50 }, { name = "daily", per = "tenant.id", window = "day", cost_usd = 20, action = "stop" }]
"""


@pytest.fixture
def as_a_driver(monkeypatch):
    """Our pytest plugin isolates this process, which would then tell its workers nothing."""
    monkeypatch.setattr(defaults, "is_isolated", False)


def on_another_machine(calls, **variables):
    settings, problems = load({handing_on.CALLS: json.dumps({"calls": calls}), **variables})
    assert not problems
    return settings


@pytest.mark.integration
@pytest.mark.parametrize("is_an_argument", [False, True])
def test_another_machine_gets_the_same_settings_without_the_file(tmp_path, is_an_argument):
    file = tmp_path / "own.toml"
    file.write_text(FILE)
    environ = {"SPANLEDGER_MAX_WAIT": "7", "SPANLEDGER_PLANNED_ROUNDS": "3"}
    if is_an_argument:
        settings, problems = load(environ, config=file, planned_rounds=4)
    else:
        settings, problems = load(environ | {"SPANLEDGER_CONFIG": str(file)}, planned_rounds=4)
    assert not problems

    calls = portable.as_calls(settings)
    file.unlink()

    assert on_another_machine(calls) == settings
    assert (settings.max_wait, settings.planned_rounds, len(settings.budgets)) == (7, 4, 2)


@pytest.mark.integration
def test_a_password_stays_behind_and_the_workers_own_url_takes_its_place():
    settings, _ = load({}, store_url="redis://:sesame@127.0.0.1:1/0")
    calls = portable.as_calls(settings)

    assert on_another_machine(calls).store_url == "withheld"
    assert on_another_machine(calls, SPANLEDGER_STORE_URL="redis://127.0.0.1:2/0").store_url == "redis://127.0.0.1:2/0"


def test_a_sqlite_file_is_not_named_to_another_machine(tmp_path):
    settings, _ = load({}, store_url=f"sqlite:///{tmp_path}/own.db")
    assert on_another_machine(portable.as_calls(settings)).store_url is None


def test_workers_get_the_collectors_address_and_none_of_its_secrets(as_a_driver, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:1")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://me:hush@127.0.0.1:1")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "key=hush")
    spanledger.instrument(store_namespace="$HOME")
    variables = driver_settings.for_workers()

    assert "hush" not in str(variables)
    monkeypatch.setenv(driver_settings.VARIABLE, os.path.expandvars(variables[driver_settings.VARIABLE]))
    received = DriverSettings.received()
    assert received.exporting == {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1"}
    assert on_another_machine(received.calls).store_namespace == "$HOME"


def test_another_machine_refuses_calls_if_the_settings_file_is_gone(as_a_driver, tmp_path, monkeypatch, caplog):
    file = tmp_path / "own.toml"
    file.write_text("budget = [{ model_calls = 1 }]")
    spanledger.instrument(config=file)
    file.unlink()

    monkeypatch.setenv(driver_settings.VARIABLE, driver_settings.for_workers()[driver_settings.VARIABLE])
    settings, _ = load({handing_on.CALLS: json.dumps({"calls": DriverSettings.received().calls})})
    assert settings.budget_problems
    assert "workers on other machines get no settings" in caplog.text


def test_only_a_task_that_has_called_a_model_flushes(traces, api, monkeypatch):
    flushes = []
    flush = exits.flush
    monkeypatch.setattr(exits, "flush", lambda timeout_s: flushes.append(timeout_s) or flush(timeout_s))

    counts = []
    for calls_a_model in (False, True, False):
        task = engines.Task(None)
        with task:
            if calls_a_model:
                api.create()
        task.finish()
        counts.append(len(flushes))
    assert counts == [0, 1, 1]


@pytest.mark.integration
def test_beside_an_engine_each_run_has_a_total_of_its_own_in_redis(provider, tmp_path):
    with RedisServer() as redis:
        env = {"SPANLEDGER_STORE_URL": redis.url, "SPARK_HOME": str(tmp_path)}
        for _ in range(2):
            ended = run("--total", "model_calls=2", *app(tmp_path, CALLS, "print(calls(3))"), env=env)
            assert (ended.code, ended.out) == (3, "2\n")
        assert len(redis.client.keys("spanledger:v1:total:*")) == 2


def test_with_no_engine_the_total_stays_in_its_file(monkeypatch):
    monkeypatch.delenv("SPARK_HOME", raising=False)
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setitem(sys.modules, "pyspark", None)
    total = RunTotal.create("model_calls=2", Settings(store_url="redis://127.0.0.1:1/0"))
    total.folder.leave()
    assert total.redis_url is None
