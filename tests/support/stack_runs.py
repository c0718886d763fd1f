"""Runs apps under `opentelemetry-instrument`, set up by their environment alone."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from scripted_provider import Reply, ScriptedProvider
from stack_programs import ROOT

DEMO = ROOT / "examples" / "demo.py"
APP = Path(__file__).with_name("stack_app.py")

CALL_COST = (1000 * 2.50 + 100 * 10.00) / 1e6
"""What a call of `turns` costs at gpt-4o's list price."""


@contextmanager
def started(stack, service, *arguments, **settings):
    """The app is running inside the block, and has ended without complaint after it."""
    environment = {
        "PATH": os.environ["PATH"],
        "XDG_STATE_HOME": os.environ["XDG_STATE_HOME"],  # the temporary folder that conftest.py gives each test
        "OTEL_SERVICE_NAME": service,
        "OTEL_EXPORTER_OTLP_ENDPOINT": stack.url(4317),
        "OTEL_LOGS_EXPORTER": "none",
        **settings,
    }
    command = [Path(sys.executable).with_name("opentelemetry-instrument"), sys.executable, *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:
        try:
            yield
            _, errors = process.communicate(timeout=300)
        finally:
            process.kill()
    assert process.returncode == 0, errors
    assert "Traceback" not in errors, errors
    assert "Failed to export" not in errors, errors


def demo(stack, service, **settings):
    with started(stack, service, DEMO, **settings):
        pass


@contextmanager
def taking_turns(stack, service, plan, **settings):
    """Runs stack_app.py, whose turns with `wait` go on when the block ends. Gives the provider."""

    def script(asked):
        return Reply(
            input=1000, output=100, cached=600 * (asked.question == "cached"), reports_usage=asked.question != "silent"
        )

    with (
        ScriptedProvider(script) as provider,
        started(stack, service, APP, json.dumps(plan), **provider.environment, **settings),
    ):
        yield provider


def turns(stack, service, plan, **settings):
    with taking_turns(stack, service, plan, **settings):
        pass
