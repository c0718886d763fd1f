"""Makes random traces with every sort of call that the report knows, as the lines of a trace file."""

import json
import random
from datetime import UTC, datetime

from report_spans import call, line, ours, span, turn

FIRST_DAY = int(datetime(2026, 10, 30, tzinfo=UTC).timestamp())
DAYS = 4
MODELS = ("gpt-4o", "gpt-4o-mini", "claude-sonnet-4-6", 'it\'s \\ "größer"')
TENANTS = ("acme", "globex", "", 42, "o'brien; --")
_MAX_DEPTH = 5


def numbered_calls(rng, count):
    """Return the calls of one process, hours or days apart, each with the running totals that the product writes."""
    process = f"{rng.getrandbits(64):016x}"
    start_ms = FIRST_DAY * 1000
    first_end_ms = start_ms
    previous_end_ms = start_ms
    picodollars = 0
    calls = []
    for number in range(1, count + 1):
        cost = rng.randrange(10**11)
        picodollars += cost
        totals = f"{process} {number} {picodollars} {first_end_ms - start_ms} {previous_end_ms - start_ms}"
        times = dict.fromkeys(("startTimeUnixNano", "endTimeUnixNano"), str(start_ms * 10**6))
        calls.append(call(None, {"spanledger.running_totals": totals}, cost=cost / 10**12, **times))
        previous_end_ms = start_ms
        start_ms += rng.randrange(rng.choice([1, 1, 1, 100]) * 3_600_000)
    return calls


class RandomHistory:
    """Traces over four days around a month's end. With `only_exact`, every call has a price and reported usage."""

    def __init__(self, seed, *, only_exact=False):
        self.rng = random.Random(seed)
        self.lines = []
        self._only_exact = only_exact
        self._clock = 0
        self._resource = {}

    def add_traces(self, count):
        for _ in range(count):
            # Some traces begin just before midnight, so that their calls are on two days.
            second_of_day = self.rng.choice([self.rng.randrange(86_400), 86_395])
            self._clock = FIRST_DAY + self.rng.randrange(DAYS) * 86_400 + second_of_day
            self._resource = {"service.name": "shop", "tenant.id": self._tenant()}
            self._add_work(parent=None, depth=0)
        self.rng.shuffle(self.lines)
        return self

    def _add_work(self, parent, depth):
        """Add a span and all below it, and return how many model calls a turn above would count."""
        choices = [self._add_call] * 4 + [self._add_charge, self._add_gateway_call]
        if depth < _MAX_DEPTH:
            choices += [self._add_parent] * (4 if parent else 20)
        return self.rng.choice(choices)(parent, depth)

    def _add_parent(self, parent, depth):
        kind = self.rng.choice(["turn", "turn", "tool_call", "app"])
        about = {"tenant.id": self._tenant(), "spanledger.depth": depth}
        if kind == "turn":
            own = turn("support", parent, about, **self._times())
        elif kind == "app":
            own = span("GET /orders", parent, {"tenant.id": self._tenant()}, **self._times())
        else:
            own = ours(kind, kind, parent, about, **self._times())

        calls = sum(self._add_work(own, depth + (kind != "app")) for _ in range(self.rng.randint(1, 3)))
        if kind == "turn":
            own["attributes"].append({"key": "spanledger.total.model_calls", "value": {"intValue": str(calls)}})
        self._write(own)
        return calls

    def _add_charge(self, parent, depth):
        facts = {"spanledger.charge.name": "search", "spanledger.cost_usd": self._cost(), "tenant.id": self._tenant()}
        self._write(ours("charge", "charge search", parent, facts | {"spanledger.depth": depth}, **self._times()))
        return 0

    def _add_call(self, parent, depth):
        rng = self.rng
        sources = ["provider"] * 6 + ["cache", "none"]
        if not self._only_exact:
            sources += ["estimated", "unmetered"]
        source = rng.choice(sources)
        model = rng.choice(MODELS)
        tokens = (rng.randrange(1, 10**6), rng.randrange(1000))
        facts = {"tenant.id": self._tenant(), "spanledger.depth": depth}
        facts["gen_ai.response.model"] = rng.choice([None, None, f"{model}-2026"])
        is_counted = source != "cache"

        if source == "none":
            unsent = rng.choice([{}, {"spanledger.failure.reason": "budget_exhausted"}, {"spanledger.attempts": 0}])
            facts |= unsent
            is_counted = not unsent
        if source == "unmetered":
            facts["spanledger.cost_usd"] = self._cost()
        if source == "provider":
            facts["gen_ai.usage.cache_read.input_tokens"] = rng.choice([None, tokens[0] // 2])
            facts["gen_ai.usage.cache_write.input_tokens"] = rng.choice([None, tokens[0] // 4])

        chance = rng.random()
        if chance < 0.1:
            facts["gen_ai.operation.name"] = "embeddings"
            tokens = (tokens[0], None)
            is_counted = False
        elif chance < 0.3 and source in ("provider", "estimated"):
            facts["spanledger.usage.by_model"] = self._split(model, is_estimated=source == "estimated")
        elif chance < 0.5:
            facts["gen_ai.response.id"] = f"job-{rng.randrange(12)}"
            facts["spanledger.usage.retrievable"] = rng.choice([True, True, None])
        elif chance < 0.55 and not self._only_exact:
            tokens = rng.choice([(tokens[0], None), (None, tokens[1])])

        if not self._only_exact:
            facts["spanledger.unpriced"] = True if rng.random() < 0.05 else None
            facts["spanledger.usage.uncertain"] = True if rng.random() < 0.03 else None
        self._write(call(parent, facts, model=model, tokens=tokens, cost=self._cost(), source=source, **self._times()))
        return int(is_counted)

    def _add_gateway_call(self, parent, depth):
        """Add a client's call with the gateway's copy of it, and sometimes a call of the gateway's own."""
        response = {"gen_ai.response.id": f"reply-{self.rng.random()}"}
        clients = call(parent, response | {"spanledger.depth": depth}, **self._times())
        request = span("POST", clients, **self._times())
        server = span("POST /v1/chat/completions", request, **self._times(), kind=2)
        marks = self.rng.choice([response, {"spanledger.relayed": True, "spanledger.joined": True}])
        gateways = [server, call(server, marks, cost=0.02, **self._times())]
        has_guard = self.rng.random() < 0.5
        if has_guard:
            gateways.append(call(server, model="guard", **self._times()))

        self._write(clients)
        self._write(request)
        self.lines.append(line(*gateways, resource={"service.name": "gateway"}))
        return 1 + has_guard

    def _split(self, main_model, *, is_estimated):
        shares = {}
        for model in self.rng.sample(MODELS, 2):
            share = {"input_tokens": 0, "output_tokens": 0, "model_calls": int(model == main_model)}
            for name in ["estimated_tokens"] if is_estimated else ["input_tokens", "output_tokens"]:
                share[name] = self.rng.randrange(1, 1000)
            if self.rng.random() < 0.3:
                share["cache_read_tokens"] = 7
            if (cost := self._cost()) is not None:
                share["cost_usd"] = cost
            shares[model] = share
        return json.dumps(shares)

    def _cost(self):
        if not self._only_exact and self.rng.random() < 0.1:
            return None
        return self.rng.randrange(10 ** self.rng.randint(1, 13)) / 10**12

    def _tenant(self):
        return self.rng.choice(TENANTS) if self.rng.random() < 0.3 else None

    def _times(self):
        self._clock += 1
        start = self._clock * 10**9
        return {"startTimeUnixNano": str(start), "endTimeUnixNano": str(start + self.rng.randrange(10**10))}

    def _write(self, own):
        self.lines.append(line(own, resource=self._resource))
