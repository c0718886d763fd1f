"""Gives Hermes a home whose settings turn off all that it would download, install, probe or ask by itself."""

import json
import os
import tempfile
import time
from importlib import metadata
from pathlib import Path

from scripted_provider import Reply

QUIET = {"HERMES_DISABLE_LAZY_INSTALLS": "1", "TIRITH_ENABLED": "false"}
SETTINGS = {
    "agent": {"environment_probe": False},
    "auxiliary": {"title_generation": {"enabled": False}},
    "curator": {"enabled": False},
    "model_catalog": {"enabled": False},
    "security": {"tirith_enabled": False, "allow_lazy_installs": False},
}
_MODEL_ROUTES = ("/chat/completions", "/messages", "/responses")

# Hermes reads some of these as it is imported, so they cannot wait for a fixture.
_folder = tempfile.TemporaryDirectory(prefix="hermes-", ignore_cleanup_errors=True)
HOME = Path(_folder.name)
os.environ.update(QUIET, HERMES_HOME=str(HOME))


def endpoint():
    return {"provider": "custom", "base_url": os.environ["OPENAI_BASE_URL"], "api_key": "scripted-key"}


def configure(**sections):
    """Write the settings, with these sections added, for the provider that the test has started."""
    model = {**endpoint(), "default": "gpt-4o", "context_length": 128_000, "ollama_num_ctx": 0}
    (HOME / "config.yaml").write_text(json.dumps({"model": model, **SETTINGS, **sections}))

    # Hermes has no setting for its list of models or its check for updates. It skips both while their caches are fresh.
    (HOME / "models_dev_cache.json").write_text(json.dumps({"none": {"models": {}}}))
    last_check = {"ts": time.time(), "behind": 0, "rev": None, "ver": metadata.version("hermes-agent")}
    (HOME / ".update_check").write_text(json.dumps(last_check))


def turn_away_questions(provider):
    """Answer 404, outside the script, when Hermes asks its endpoint what kind of server it is and what it charges."""
    answer = provider.answer

    def answer_model_calls(asked):
        if asked.path.partition("?")[0].endswith(_MODEL_ROUTES):
            return answer(asked)
        return Reply(status=404), 0

    provider.answer = answer_model_calls
