"""Two made-up weeks of a support service, alike but for noise and for one cause of cost that is planted in the second.

python tests/support/report_week.py CAUSE SEED > spans.jsonl
"""

import random
import sys
from datetime import UTC, datetime
from typing import NamedTuple

from report_fleet import RATES
from report_spans import call, line, ours, turn

WEEKS = ("2026-11-02..2026-11-08", "2026-11-09..2026-11-15")
CAUSES = ("tool", "model", "tenant")
FIRST_MONDAY = int(datetime(2026, 11, 2, tzinfo=UTC).timestamp())
WEEK_S = 7 * 86400


class Agent(NamedTuple):
    weight: int
    model: str
    prompt: int
    tools: dict  # the tokens that each tool returns


class Service(NamedTuple):
    turns_by_tenant: dict
    agents: dict


USUAL = Service(
    {"acme": 90, "globex": 60, "initech": 40, "umbrella": 30, "hooli": 30},
    {
        "support": Agent(5, "gpt-4o", 1500, {"find_order": 400, "search_help": 600, "get_policy": 500}),
        "research": Agent(2, "gpt-4o", 2500, {"web_search": 900, "read_page": 1500}),
        "triage": Agent(4, "gpt-4o-mini", 1800, {"label": 400, "find_order": 400}),
    },
)


def plant(cause, rng):
    """Return the service with one cause planted, and the key and the value that name that cause."""
    tenants = dict(USUAL.turns_by_tenant)
    agents = dict(USUAL.agents)
    if cause == "tenant":
        culprit = rng.choice([*tenants])
        tenants[culprit] += rng.randint(120, 250)
        return Service(tenants, agents), "tenant.id", culprit

    if cause == "model":
        name, culprit = rng.choice([("triage", "gpt-4o"), ("triage", "claude-sonnet-4-6")])
        agents[name] = agents[name]._replace(model=culprit)
        return Service(tenants, agents), "model", culprit

    name = rng.choice(["support", "research"])
    culprit = rng.choice([*agents[name].tools])
    grown = agents[name].tools | {culprit: rng.randint(9000, 15000)}
    agents[name] = agents[name]._replace(tools=grown)
    return Service(tenants, agents), "tool_result", culprit


def two_weeks(cause, seed):
    """Return the spans of both weeks, and the key and the value that name the cause."""
    rng = random.Random(seed)
    changed, key, culprit = plant(cause, rng)
    spans = [*week(USUAL, FIRST_MONDAY, rng), *week(changed, FIRST_MONDAY + WEEK_S, rng)]
    return spans, key, culprit


def week(service, monday, rng):
    for tenant, turns in service.turns_by_tenant.items():
        for _ in range(noisy(turns, rng, 0.1)):
            (name,) = rng.choices([*service.agents], [agent.weight for agent in service.agents.values()])
            start = monday + rng.randrange(WEEK_S - 100)
            yield from one_turn(name, service.agents[name], tenant, start, rng)


def one_turn(name, agent, tenant, start, rng):
    seconds = iter(range(start, start + 100))

    def next_second():
        at = next(seconds) * 10**9
        return {"startTimeUnixNano": str(at), "endTimeUnixNano": str(at + 10**9 // 2)}

    keys = {"tenant.id": tenant, "gen_ai.conversation.id": f"c{rng.randrange(10**9)}"}
    root = turn(name, None, keys, **next_second())
    yield root

    prompt = noisy(agent.prompt, rng, 0.3)
    for rounds_left in reversed(range(rng.randint(1, 4))):
        written = rng.randrange(40, 300)
        input_rate, _, output_rate = RATES[agent.model]
        cost = (prompt * input_rate + written * output_rate) / 1e6
        provider = {"gen_ai.provider.name": "anthropic" if agent.model.startswith("claude") else "openai"}
        yield call(root, provider, model=agent.model, tokens=(prompt, written), cost=cost, **next_second())

        prompt += written
        if rounds_left:
            round_ = ours("tool_round", "tool_round", root, **next_second())
            yield round_
            for tool in rng.sample([*agent.tools], rng.choice([1, 1, 2])):
                yield ours("tool_call", f"execute_tool {tool}", round_, **next_second())
                prompt += noisy(agent.tools[tool], rng, 0.5)


def noisy(usual, rng, share):
    return round(usual * rng.uniform(1 - share, 1 + share))


if __name__ == "__main__":
    sys.stdout.writelines(map(line, two_weeks(sys.argv[1], int(sys.argv[2]))[0]))
