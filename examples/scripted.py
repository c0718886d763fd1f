"""Lets the examples run with no key, on the scripted provider that the tests use."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from provider_exports import openai_usage_csv
from scripted_provider import Reply, ScriptedProvider

__all__ = ["Reply", "scripted_unless"]


@contextmanager
def scripted_unless(real, script, bill=None):
    """Send this process's clients to a scripted provider, unless the user asked for a real one.

    If `bill` is a path, what the scripted provider has billed is saved there, in the form of OpenAI's usage export.
    """
    if real:
        yield
        return
    with ScriptedProvider(script) as provider:
        os.environ.update(provider.environment)
        yield
    if bill:
        Path(bill).write_text(openai_usage_csv(provider.bill), "utf-8", newline="")
