"""A tool's name that the model wrote leaves the process only if it cannot be content."""

import pytest
from calling import MESSAGES, done, each_api
from scripted_provider import Reply

import spanledger

GARBLED = [
    'search(customer="Zorblatt")',
    "search<|channel|>Zorblatt",
    'search{"q":"Zorblatt"}',
    "search Zorblatt",
    "search:Zorblatt",
    "search\nZorblatt",
    "Zorblatt" * 9,
]


def exported(traces):
    return "".join(span.raw.to_json() for span in traces.spans)


async def answer_one_round(api, tools):
    requests = api.requests(await done(api.create(MESSAGES, tools)))
    await done(api.create([*MESSAGES, *api.answers(requests)], tools))


@each_api()
async def test_a_call_that_was_written_as_its_name_is_not_exported(api, provider, traces):
    provider.play(Reply(tools=GARBLED))
    await answer_one_round(api, ["search"])
    assert [tool.name for tool in traces.of("tool_call")] == ["execute_tool (invalid name)"] * len(GARBLED)
    assert "Zorblatt" not in exported(traces)


@each_api()
async def test_a_name_that_was_offered_or_is_an_identifier_is_kept(api, provider, traces):
    names = ["look up (orders)", "検索", "not_offered.v2"]
    provider.play(Reply(tools=names))
    await answer_one_round(api, names[:2])
    assert [tool["gen_ai.tool.name"] for tool in traces.of("tool_call")] == names


def test_the_apps_own_name_for_a_tool_is_kept(traces):
    spanledger.tool(name="look it up!")(lambda: None)()
    assert traces.one("tool_call").name == "execute_tool look it up!"


def test_a_call_id_that_repeats_the_name_is_left_out(api, provider, traces):
    provider.play(Reply(tools=[GARBLED[0], "search"], call_ids=[f"functions.{GARBLED[0]}:0", "functions.search:1"]))
    with spanledger.turn():
        api.create(tools=["search"])
    assert [tool.get("gen_ai.tool.call.id") for tool in traces.of("tool_call")] == [None, "functions.search:1"]
    assert "Zorblatt" not in exported(traces)


@pytest.mark.parametrize("build", ["agent", "tool_graph"])
def test_langchain_answers_such_a_call_as_before(build, provider, traces):
    pytest.importorskip("langchain_openai")
    import langchain_parts as parts

    provider.play(Reply(tools=[GARBLED[0], "look it up"]))
    result = getattr(parts, build)(tools=[parts.as_tool("look it up")]).invoke(parts.ask())
    assert "Zorblatt" in result["messages"][2].content
    tools = {tool["gen_ai.tool.name"]: tool["outcome"] for tool in traces.of("tool_call")}
    assert tools == {"(invalid name)": "failed", "look it up": "completed"}
    assert "Zorblatt" not in exported(traces)
