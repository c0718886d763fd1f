import pytest

pytest.importorskip("langchain")

from langchain.agents import create_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage


class Scripted(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def search(query: str) -> str:
    """Search."""
    return "found"


def test_an_agent_on_another_providers_model_is_traced(traces):
    usage = {"input_tokens": 30, "output_tokens": 4, "total_tokens": 34}
    asking = AIMessage("", tool_calls=[{"id": "1", "name": "search", "args": {"query": "x"}}], usage_metadata=usage)
    model = Scripted(messages=iter([asking, AIMessage("Done.", usage_metadata=usage)]))
    create_agent(model, [search]).invoke({"messages": "Help"})
    assert traces.outline() == ["invoke_agent agent", "  chat", "  tool_round", "    execute_tool search", "  chat"]
    assert traces.one("turn").tokens == (60, 8)
