"""The MCP server that `mcp_agent.py` starts. Its one tool calls a model three times."""

from mcp.server import MCPServer
from openai import OpenAI

server = MCPServer("research", log_level="CRITICAL")


@server.tool()
def research(query: str) -> str:
    """Look into a question."""
    notes = query
    with OpenAI() as client:
        for step in ("List what is known.", "Check each claim.", "Sum up in three sentences."):
            messages = [{"role": "user", "content": f"{notes}\n\n{step}"}]
            notes = client.chat.completions.create(model="gpt-4o-mini", messages=messages).choices[0].message.content
    return notes


if __name__ == "__main__":
    server.run()
