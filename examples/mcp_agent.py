"""An agent and its MCP server, in two processes, under one cap of six model calls.

    spanledger run python examples/mcp_agent.py

The agent keeps asking for research, and the server calls a model three times for each request. The cap stops both after
two calls of the agent's and four of the server's. The server, in `mcp_server.py`, has no code for spanledger.

It needs the `mcp` package. A scripted provider on loopback plays the model. With `--real` both use OpenAI and your
OPENAI_API_KEY.
"""

import argparse
import asyncio
import json
import os
import sys
from contextlib import suppress
from pathlib import Path

from mcp import Client, StdioServerParameters
from openai import AsyncOpenAI
from scripted import Reply, scripted_unless

import spanledger
from spanledger import Budget


async def agent(model, server, question):
    listed = await server.list_tools()
    tools = [
        {"type": "function", "function": {"name": tool.name, "parameters": tool.input_schema}} for tool in listed.tools
    ]
    messages = [{"role": "user", "content": question}]
    while True:
        completion = await model.chat.completions.create(model="gpt-4o", messages=messages, tools=tools)
        reply = completion.choices[0].message
        if not reply.tool_calls:
            return reply.content

        messages.append(reply)
        for call in reply.tool_calls:
            result = await server.call_tool(call.function.name, json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result.content[0].text})


async def answer(question):
    script = str(Path(__file__).with_name("mcp_server.py"))
    env = {name: value for name, value in os.environ.items() if name.startswith("OPENAI_")}
    parameters = StdioServerParameters(command=sys.executable, args=[script], env=env)

    async with AsyncOpenAI() as model, Client(parameters) as server:
        with suppress(spanledger.BudgetExhausted), spanledger.turn("agent") as turn:
            print(await agent(model, server, question))
    return turn.report


def never_satisfied(asked):
    return Reply(tools=asked.tools, input=1000, output=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--real", action="store_true", help="use OpenAI instead of the scripted provider")
    options = parser.parse_args()
    spanledger.instrument(budgets=[Budget(name="runaway", model_calls=6, action="stop")])
    with scripted_unless(options.real, never_satisfied):
        report = asyncio.run(answer("Research why the Roman Republic fell, from several sides."))

    usage = report.usage
    exactness = "exact" if usage.exact else "not exact"
    print(f"The turn: {report.outcome}, {usage.model_calls} calls, ${usage.cost_usd:.4f}, {exactness}")
    for model, its_usage in sorted(report.by_model.items()):
        print(f"  {model}: {its_usage.model_calls} calls")


if __name__ == "__main__":
    main()
