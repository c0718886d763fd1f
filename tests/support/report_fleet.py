"""A made-up month of a service with several tenants and agents, as spans. Costs are at the models' list prices.

python tests/support/report_fleet.py TURNS > spans.jsonl
"""

import random
import sys
from datetime import UTC, datetime

from report_spans import call, line, ours, turn

START = int(datetime(2026, 11, 1, tzinfo=UTC).timestamp())
TENANTS = {"acme": 9, "globex": 5, "initech": 3, "umbrella": 2, "hooli": 2} | {f"tenant-{n}": 0.3 for n in range(12)}
RATES = {"gpt-4o": (2.5, 1.25, 10), "gpt-4o-mini": (0.15, 0.075, 0.6), "claude-sonnet-4-6": (3, 0.3, 15)}
AGENTS = {  # weight, model, prompt, whether it is cached, most rounds, and the tokens that each tool returns
    "support": (6, "gpt-4o", 2200, True, 3, {"find_order": 120, "search_help": 400}),
    "research": (2, "claude-sonnet-4-6", 3000, False, 7, {"web_search": 900, "read_page": 4200}),
    "triage": (4, "gpt-4o-mini", 700, False, 1, {"label": 30}),
}
SIDE_CALLS = {"search_help": ("gpt-4o-mini", 6000), "read_page": ("gpt-4o", 9000)}
TROUBLE = [("failed", None), ("incomplete", "budget_exhausted"), ("incomplete", "output_truncated")]


class _Turn:
    def __init__(self, rng):
        self.rng, day = rng, int(rng.triangular(0, 30, 24))
        day -= rng.choice([0, 2]) if day % 7 in (0, 6) and day > 1 else 0
        self.clock = (START + day * 86400 + rng.randrange(80_000)) * 10**9

    def now(self):
        self.clock += 10**9
        return {"startTimeUnixNano": str(self.clock), "endTimeUnixNano": str(self.clock + 10**9 // 2)}

    def call(self, parent, model, given, cached=0):
        written, rates = self.rng.randrange(40, 400), RATES[model]
        cost = ((given - cached) * rates[0] + cached * rates[1] + written * rates[2]) / 1e6
        provider = "anthropic" if model.startswith("claude") else "openai"
        facts = {"gen_ai.provider.name": provider, "gen_ai.usage.cache_read.input_tokens": cached or None}
        source = "estimated" if not cached and self.rng.random() < 0.003 else "provider"
        return call(parent, facts, model=model, tokens=(given, written), cost=cost, source=source, **self.now())

    def spans(self):
        rng = self.rng
        (name,) = rng.choices([*AGENTS], [agent[0] for agent in AGENTS.values()])
        _, model, prompt, caches, rounds, tools = AGENTS[name]
        outcome, reason = rng.choice(TROUBLE) if rng.random() < 0.02 * rounds else ("completed", None)
        about = {"tenant.id": rng.choices([*TENANTS], TENANTS.values())[0]}
        about["error.type"] = "TimeoutError" if outcome == "failed" else None
        yield (root := turn(name, None, about, outcome=outcome, reason=reason, **self.now()))
        yield self.call(root, model, prompt, 2048 * caches)
        for number in range(rng.randint(0, rounds)):
            yield (round_ := ours("tool_round", "tool_round", root, {"spanledger.depth": 1}, **self.now()))
            tool = rng.choice([*tools])
            facts = {"gen_ai.tool.name": tool, "spanledger.tool.repeats": 1 if number and rng.random() < 0.1 else None}
            yield (run := ours("tool_call", f"execute_tool {tool}", round_, facts, **self.now()))
            if tool in SIDE_CALLS:
                yield self.call(run, *SIDE_CALLS[tool])
            cached, prompt = prompt * caches, prompt + tools[tool]
            yield self.call(root, model, prompt, cached)


def fleet(turns, seed=1):
    rng = random.Random(seed)
    return [span for _ in range(turns) for span in _Turn(rng).spans()]


if __name__ == "__main__":
    sys.stdout.writelines(map(line, fleet(int(sys.argv[1]))))
