"""Anthropic's tool runner, which makes a tool's result of any exception."""

import inspect

import pytest
from calling import CLAUDE, MESSAGES, Messages, done
from conversations import NAME, cap, check_prompts, last_prompt
from scripted_provider import Reply

import spanledger
from spanledger._core.errors import STOPPED

anthropic = pytest.importorskip("anthropic", "0.68")


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("options", [{}, {"stream": True}, {"stream": True, "run_tools_eagerly": True}], ids=str)
async def test_a_refusal_in_a_tool_shows_the_model_nothing_of_the_budget(is_async, options, provider, traces):
    client = Messages(is_async).client
    start = client.beta.messages.tool_runner
    if not options.keys() <= inspect.signature(start).parameters.keys():
        pytest.skip("this release runs no tools eagerly")
    traces.instrument(budgets=[cap(model_calls=0, when={"gen_ai.request.model": "costly"})])
    provider.play(Reply(tools=["research", "research"]))

    def research(query: str) -> str:
        """Research."""
        return client.messages.create(model="costly", max_tokens=50, messages=MESSAGES)

    async def research_async(query: str) -> str:
        """Research."""
        return await research(query)

    tool = anthropic.beta_async_tool(research_async, name="research") if is_async else anthropic.beta_tool(research)
    await done(start(model=CLAUDE, max_tokens=500, messages=MESSAGES, tools=[tool], **options).until_done())
    check_prompts(provider)
    assert last_prompt(provider).count(STOPPED) == 2
    with pytest.raises(spanledger.BudgetExhausted, match=NAME):
        await done(research("outside the runner"))
