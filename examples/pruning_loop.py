"""A hand-written tool loop that has a cheap model prune each long result. It knows nothing of spanledger.

    spanledger run python examples/pruning_loop.py

The loop shows as one turn, and each pruning call shows under its tool round, priced as gpt-4o-mini.
A scripted provider plays the models. With `--real` the loop uses OpenAI and your OPENAI_API_KEY.
"""

import json
import sys

from openai import OpenAI
from scripted import Reply, scripted_unless

SEARCH = {
    "type": "function",
    "function": {
        "name": "search_logs",
        "description": "The log lines of a service.",
        "parameters": {"type": "object", "properties": {"service": {"type": "string"}}, "required": ["service"]},
    },
}


def search_logs(service):
    lines = [f"02:{minute:02} {service} served a request in 31 ms" for minute in range(60)]
    return "\n".join([*lines, f"03:00 {service} lost its database connection"])


def prune(client, text):
    request = [{"role": "user", "content": f"Keep only the unusual lines:\n{text}"}]
    return client.chat.completions.create(model="gpt-4o-mini", messages=request).choices[0].message.content


def investigate(client, question):
    messages = [{"role": "user", "content": question}]
    for _ in range(8):
        reply = client.chat.completions.create(model="gpt-4o", messages=messages, tools=[SEARCH]).choices[0].message
        if not reply.tool_calls:
            return reply.content
        messages.append(reply)
        for call in reply.tool_calls:
            found = search_logs(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": prune(client, found)})
    return "I gave up."


def script(asked):
    if not asked.tools:
        return Reply(asked.question.splitlines()[-1])
    if asked.rounds < 2:
        return Reply(tools=[("search_logs", {"service": ("checkout", "payments")[asked.rounds]})])
    return Reply("Both services lost their database at 03:00.")


if __name__ == "__main__":
    with scripted_unless("--real" in sys.argv, script):
        print(investigate(OpenAI(), "Why did the checkout and payments services fail last night?"))
