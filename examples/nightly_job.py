"""A cron job whose agent runs out of iterations, and then writes a fluent summary.

    spanledger run --fail-incomplete python examples/nightly_job.py

The app exits with 0 and the summary sounds finished. But spanledger's notice is printed before the summary, and the
command exits with 3, so cron sees the failure.
A scripted provider plays the model. With `--real` the job uses OpenAI and your OPENAI_API_KEY.
"""

import json
import sys

from openai import OpenAI
from scripted import Reply, scripted_unless

import spanledger

MAX_ITERATIONS = 3
RECONCILE = {
    "type": "function",
    "function": {
        "name": "reconcile",
        "description": "Reconcile one account.",
        "parameters": {"type": "object", "properties": {"account": {"type": "integer"}}, "required": ["account"]},
    },
}


@spanledger.tool
def reconcile(account):
    spanledger.add_receipt(f"journal_{account}")
    spanledger.set_effects("confirmed")
    return f"Account {account} balances."


@spanledger.turn("nightly-reconciliation")
def run(client):
    turn = spanledger.current_turn()
    messages = [{"role": "user", "content": "Reconcile accounts 1 to 10, one at a time."}]

    def ask(**options):
        return client.chat.completions.create(model="gpt-4o", messages=messages, **options).choices[0].message

    for _ in range(MAX_ITERATIONS):
        reply = ask(tools=[RECONCILE], parallel_tool_calls=False)
        if not reply.tool_calls:
            return turn, reply.content
        messages.append(reply)
        for call in reply.tool_calls:
            result = reconcile(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    turn.mark_incomplete("iteration_limit", used=MAX_ITERATIONS, max=MAX_ITERATIONS)
    messages.append({"role": "user", "content": "Summarise the night's work."})
    return turn, ask().content


def script(asked):
    if asked.tools:
        return Reply(tools=[("reconcile", {"account": asked.rounds + 1})])
    return Reply("All the accounts that I checked are in balance.")


if __name__ == "__main__":
    with scripted_unless("--real" in sys.argv, script):
        finished, text = run(OpenAI())
    print(finished.report.present(text))
