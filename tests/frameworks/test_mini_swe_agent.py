# needs: mini-swe-agent
"""mini-swe-agent has no adapter. Its own command is run here with the settings that the guide gives for it."""

import re
from pathlib import Path

import pytest
from cli_apps import SCRIPTS, of_kind, run, spans_in
from scripted_provider import Reply

GUIDE = (Path(__file__).parents[2] / "docs" / "any-agent.md").read_text("utf-8")
SETTINGS = re.search(r"^```toml\n(.*?)^```", GUIDE, re.M | re.S)[1]

LOOK = Reply(tools=[("bash", {"command": "echo a private file"})])
SUBMIT = Reply(tools=[("bash", {"command": "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"})])
PROSE = Reply(text="Let me think.")  # The agent corrects a reply that has no tool call, and goes on.


@pytest.fixture
def mini(provider, tmp_path):
    """Return a function that runs the command under `spanledger run`, and returns its exit code and its one turn."""
    (tmp_path / "spanledger.toml").write_text(SETTINGS)
    out = tmp_path / "trace.jsonl"
    env = {
        "MSWEA_GLOBAL_CONFIG_DIR": str(tmp_path),
        "MSWEA_CONFIGURED": "true",
        "MSWEA_COST_TRACKING": "ignore_errors",
        "MSWEA_MODEL_RETRY_STOP_AFTER_ATTEMPT": "1",
    }

    def run_mini(*options, flags=()):
        command = [SCRIPTS / "mini", "-m", "openai/gpt-4o", "-t", "a private task", "-y", "--exit-immediately"]
        ours = ["--config", "spanledger.toml", "--fail-incomplete", "--out", out, *flags]
        ended = run(*ours, *command, "-c", "mini.yaml", *options, cwd=tmp_path, env=env)

        assert "was not found" not in ended.err
        assert not re.search("private|Submitted", out.read_text())
        spans = spans_in(out)
        (turn,) = of_kind(spans, "turn")
        assert turn["name"] == "invoke_agent mini"
        assert turn["total.input_tokens"] == sum(reply.input for reply in provider.bill)
        return ended.code, turn, of_kind(spans, "tool_call")

    return run_mini


def test_a_task_that_is_submitted_is_one_completed_turn(mini, provider):
    provider.play(LOOK, PROSE, LOOK, SUBMIT)
    code, turn, tools = mini()
    assert (code, turn["outcome"]) == (0, "completed")
    assert [(tool["name"], tool["outcome"]) for tool in tools] == [("execute_tool bash", "completed")] * 3


def test_its_step_limit_is_an_iteration_limit(mini, provider):
    provider.script = lambda asked: LOOK
    code, turn, _ = mini("--agent-class", "default", "-c", "agent.step_limit=2")
    assert (code, turn["failure.reason"], len(provider.bill)) == (3, "iteration_limit", 2)


def test_a_budget_per_turn_binds_across_its_corrections(mini, provider):
    provider.play(LOOK, PROSE, LOOK, PROSE, LOOK, SUBMIT)
    code, turn, _ = mini(flags=("--budget", "model_calls=3", "--on-exhausted", "stop"))
    assert (code, turn["failure.reason"], len(provider.bill)) == (1, "budget_exhausted", 3)
