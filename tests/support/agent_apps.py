"""Pieces of the apps whose agents are traced by an `[[agent]]` table alone."""

# The client is imported only inside a call, so that nothing but the row can start tracing in time.
LOOP = """
import os

TOOLS = [{"type": "function", "function": {"name": "search", "parameters": {}}}]

def ask(messages=None, **options):
    import requests
    body = {"model": "gpt-4o", "messages": messages or [{"role": "user", "content": "a private task"}], **options}
    response = requests.post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json=body)
    response.raise_for_status()
    return response.json()["choices"][0]["message"]

def loop(steps=10, tool=lambda: "a private result"):
    "Ask until the model answers, or `steps` times. Return the last reply."
    messages = [{"role": "user", "content": "a private task"}]
    for _ in range(steps):
        reply = ask(messages, tools=TOOLS)
        if not reply.get("tool_calls"):
            break
        messages.append(reply)
        messages += [{"role": "tool", "tool_call_id": call["id"], "content": tool()} for call in reply["tool_calls"]]
    return reply
"""


def turns(traces):
    """Return each turn's name and its reason or outcome, indented by its depth among turns."""

    def depth(span):
        if span.parent is None:
            return 0
        return depth(span.parent) + (span.parent.get("kind") == "turn")

    return [
        "  " * depth(turn) + f"{turn['gen_ai.agent.name']}: {turn.get('failure.reason') or turn['outcome']}"
        for turn in traces.of("turn")
    ]
