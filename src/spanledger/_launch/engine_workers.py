"""Gives a worker of Ray's or Spark's the settings of its driver, as tracing starts in it."""

import json
import os
import socket
from dataclasses import replace

from .._budgets.shared import WITHHELD
from .._config import family, handing_on
from .._config.family import Family
from .._config.settings import CONFIG, VARIABLES
from .._process.carriers import driver_settings
from .._process.carriers.driver_settings import DriverSettings
from . import otlp_env, totals
from .channel import Channel


def adopt_the_drivers_settings() -> None:
    """Put the driver's settings in the environment, if this process is an engine's worker."""
    driver = DriverSettings.received()
    if driver is None:
        return
    before = dict(os.environ)
    del os.environ[driver_settings.VARIABLE]

    # A worker's own headers are for its own collector, so the two sets of variables are never mixed.
    has_own_collector = any(otlp_env.setting(os.environ, signal, "ENDPOINT") for signal in otlp_env.SIGNALS)
    if not has_own_collector:
        _set_all(driver.exporting)

    if driver.host == socket.gethostname() and Family.find().folder.exists():
        _set_all(driver.variables)
    else:
        _adopt_on_another_machine(driver)
    driver_settings.adopted = dict(os.environ.items() - before.items())


def _adopt_on_another_machine(driver: DriverSettings) -> None:
    """Take the settings that need none of the driver's files. Spans then go only to the collector."""
    _set_all({name: value for name, value in driver.variables.items() if name not in (CONFIG, *VARIABLES)})
    os.environ[handing_on.CALLS] = json.dumps({"calls": driver.calls})
    del os.environ[family.VARIABLE]
    totals.keep_only_those_in_redis()

    channel = Channel.received()
    if channel is not None:
        without_files = replace(channel, out=None, receipt=False)
        _set_all(without_files.environment(name_untraced=False))


def _set_all(variables: dict[str, str]) -> None:
    """Set these variables. Where the driver has withheld a secret, the worker keeps any value of its own."""
    for name, value in variables.items():
        if value != WITHHELD or name not in os.environ:
            os.environ[name] = value
