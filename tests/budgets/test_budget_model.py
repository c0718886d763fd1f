"""Concurrent calls, changes and resets agree with a simple model, on every store. The mixes come from fixed seeds."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from itertools import permutations

from budget_redis import DEADLINE_S
from budget_stores import line, reserve, settle, worker
from seeds import each_seed

from spanledger import Budget
from spanledger._budgets.records import Change, CounterId
from spanledger._budgets.rules import Override
from spanledger._core.budget import Amounts

EACH = Budget(name="each", per="tenant.id", window="day", model_calls=6, action="stop")
ALL = Budget(name="all", per="all", window="day", model_calls=40, action="stop")
TENANTS = "abc"


class Model:
    """One account, taken one step at a time."""

    def __init__(self, budget):
        self.default = self.most = budget.model_calls
        self.used = 0
        self.armed = True

    def call(self):
        if granted := self.used < self.most:
            self.used += 1
        else:
            self.armed = False
        return granted

    def change(self, change):
        self.armed = True
        if change.verb == "reset":
            self.used = 0
        else:
            self.most = change.overrides[0].max if change.overrides else self.default


class Fleet:
    def __init__(self, url, clock, chance):
        self.workers, self.clock, self.chance = [worker(url, clock) for _ in range(3 if url else 1)], clock, chance

    def at_once(self, jobs):
        """Each on a thread of its own, with any of the workers."""
        chosen = [self.chance.choice(self.workers) for _ in jobs]
        with ThreadPoolExecutor(len(jobs)) as pool:
            return list(pool.map(lambda job, store: job(store), jobs, chosen))

    def call(self, *accounts):
        def job(store):
            lines = [line(store, budget, key) for budget, key in accounts]
            if granted := reserve(store, lines, Amounts(tokens=9, model_calls=1)):
                settle(store, lines, Amounts(tokens=5, model_calls=1))
            return granted, sum(state == "exhausted" for each in lines for state, *_ in each.alerts)

        return job

    def change(self, budget, key, change):
        return lambda store: store.change(CounterId.at(budget, key, self.clock()), change).wait(DEADLINE_S)

    def used(self, budget, key):
        for store in self.workers:
            store.flush()
        answer = self.workers[0].read(CounterId.at(budget, key, self.clock()))
        assert answer.wait(DEADLINE_S)
        return answer.result.used

    def some_change(self, most):
        raised = Change("set", (Override("model_calls", self.chance.randint(0, most), None),))
        return self.chance.choice([raised, Change("reset"), Change("reset"), Change("clear")])


@each_seed(6, quick=1)
def test_what_happens_at_once_could_have_happened_in_some_order(store_url, clock, seed):
    chance = random.Random(seed)
    fleet, models = Fleet(store_url, clock, chance), {tenant: Model(EACH) for tenant in TENANTS}
    for _ in range(12):
        calls = {tenant: chance.randint(1, 7) for tenant in TENANTS}
        changes = {tenant: [fleet.some_change(12)] * chance.randint(0, 1) for tenant in TENANTS}
        jobs = [(tenant, fleet.call((EACH, tenant))) for tenant in TENANTS for _ in range(calls[tenant])]
        jobs += [(None, fleet.change(EACH, tenant, change)) for tenant in TENANTS for change in changes[tenant]]
        chance.shuffle(jobs)
        results = list(zip(jobs, fleet.at_once([job for _, job in jobs]), strict=True))
        for tenant, before in models.items():
            granted = sum(result[0] for (whose, _), result in results if whose == tenant)
            seen, possible = (granted, fleet.used(EACH, tenant).model_calls), {}
            for order in set(permutations([None] * calls[tenant] + changes[tenant])):
                model = deepcopy(before)
                possible[sum(bool(model.change(step) if step else model.call()) for step in order), model.used] = model
            assert seen in possible
            models[tenant] = possible[seen]


@each_seed(6, quick=1)
def test_calls_under_two_budgets_fill_them_exactly_and_alert_once_for_each_change(store_url, clock, seed):
    """On a cluster the two lie on different shards."""
    chance = random.Random(seed)
    fleet, everyone = Fleet(store_url, clock, chance), Model(ALL)
    models = {tenant: Model(EACH) for tenant in TENANTS}
    for _ in range(10):
        callers = chance.choices(TENANTS, k=chance.randint(4, 20))
        results = fleet.at_once([fleet.call((ALL, None), (EACH, tenant)) for tenant in callers])
        granted = Counter(tenant for tenant, (went, _) in zip(callers, results, strict=True) if went)
        fits = {tenant: min(callers.count(tenant), max(0, model.most - model.used)) for tenant, model in models.items()}
        assert all(granted[tenant] <= fits[tenant] for tenant in TENANTS)
        assert granted.total() == min(sum(fits.values()), max(0, everyone.most - everyone.used))
        for tenant, count in granted.items():
            assert all(models[tenant].call() and everyone.call() for _ in range(count))
        assert [fleet.used(EACH, tenant).model_calls for tenant in TENANTS] == [model.used for model in models.values()]
        assert fleet.used(ALL, None)[1:5] == (5 * everyone.used, 0, 0, everyone.used)

        # Which of two full budgets refused a call is open. One more call for each full budget settles its alert.
        accounts = {(ALL, None): everyone} | {(EACH, tenant): model for tenant, model in models.items()}
        full = {account: model for account, model in accounts.items() if model.used >= model.most}
        results += [fleet.at_once([fleet.call(account)])[0] for account in full]
        armed = sum(model.armed for model in full.values())
        assert not any([model.call() for model in full.values()])  # noqa: C419
        assert sum(alerts for _, alerts in results) == armed

        for account in chance.sample([*accounts], 2):
            change = fleet.some_change(2 * accounts[account].default)
            fleet.at_once([fleet.change(*account, change)])
            accounts[account].change(change)
