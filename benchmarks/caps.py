"""What a stop budget costs an app that is far from its limit, and how bursts fare near one."""

import asyncio
import gc
import multiprocessing
import random
import statistics
import time
from tempfile import TemporaryDirectory

import openai
from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor
from overhead import BATCHES, ROUNDS, seconds_each
from workloads import Workloads, start_sdk

# isort: split
from scripted_provider import Reply, ScriptedProvider  # `workloads` has put it on the path.

import spanledger
from spanledger import Budget, BudgetExhausted

FAR_AWAY = [Budget(cost_usd=10**6, action="stop"), Budget(per="all", cost_usd=10**6, action="stop")]
FIRST_TOKEN_S, TOKENS_A_SECOND = 0.05, 2000
INPUT_TOKENS = 20


class WaitCounter(SpanProcessor):
    waits = 0

    def on_end(self, span):
        self.waits += "spanledger.budget.wait_s" in span.attributes


def show_cost_far_from_the_limit():
    """Batches take turns: bare, traced, and traced under a stop budget for each turn and one for all calls."""
    start_sdk()
    counter = WaitCounter()
    trace.get_tracer_provider().add_span_processor(counter)
    workloads = Workloads()
    gc.freeze()
    print(f"{'far from limit':<14}{'bare ms':>10}{'traced':>9}{'capped':>9}{'waits':>7}")
    for name, times in BATCHES.items():
        work = getattr(workloads, name)
        bare, traced, capped = [], [], []
        for _ in range(ROUNDS):
            bare.append(seconds_each(work, times))
            for budgets, samples in (([], traced), (FAR_AWAY, capped)):
                spanledger.instrument(budgets=budgets)
                work()
                samples.append(seconds_each(work, times) - bare[-1])
                spanledger.uninstrument()
        bare_ms, traced_ms, capped_ms = (statistics.median(samples) * 1000 for samples in (bare, traced, capped))
        print(f"{name:<14}{bare_ms:>10.2f}{traced_ms:>+9.2f}{capped_ms:>+9.2f}{counter.waits:>7}", flush=True)


def cost_of(written):
    return (INPUT_TOKENS * 2.5 + written * 10) / 10**6


def seconds_for(written):
    """A longer reply takes longer, as a real model's does. So the first to end are no fair sample."""
    return FIRST_TOKEN_S + written / TOKENS_A_SECOND


def send_burst(url, store_url, limit, lengths, together, results):
    """In a new process: send every call at once, and report the lengths of those that were refused."""
    budget = Budget(per="all", window="month", cost_usd=limit, action="stop")
    spanledger.instrument(budgets=[budget], store_url=store_url)

    async def ask(client, length):
        messages = [{"role": "user", "content": str(length)}]
        try:
            await client.chat.completions.create(model="gpt-4o", messages=messages, max_tokens=16_000)
        except BudgetExhausted:
            return length
        return None

    async def burst():
        async with openai.AsyncOpenAI(base_url=url, api_key="unused") as client:
            together.wait()
            return await asyncio.gather(*(ask(client, length) for length in lengths))

    results.put([length for length in asyncio.run(burst()) if length])


def run_burst(lengths, processes, limit):
    """Return the bill, the lengths of the refused calls, and the seconds from the first request to the last's end."""

    def script(asked):
        length = int(asked.question)
        return Reply(input=INPUT_TOKENS, output=length, wait=lambda: time.sleep(seconds_for(length)))

    spawning = multiprocessing.get_context("spawn")
    together, results = spawning.Barrier(processes), spawning.Queue()
    with ScriptedProvider(script) as provider, TemporaryDirectory() as folder:
        common = f"{provider.url}/v1", f"sqlite:///{folder}/budgets.db", limit
        shares = [lengths[first::processes] for first in range(processes)]
        workers = [spawning.Process(target=send_burst, args=(*common, share, together, results)) for share in shares]
        for worker in workers:
            worker.start()
        refused = [length for _ in workers for length in results.get()]
        for worker in workers:
            worker.join()
    bill = sum(cost_of(reply.output) for reply in provider.bill)
    first, last = provider.bill[0], provider.bill[-1]
    return bill, refused, last.billed_at - first.billed_at + seconds_for(last.output)


def show_bursts():
    """Replies have 100 to 900 tokens. A refused call fitted if what was left in the end would have paid for it."""
    print(
        f"\n{'calls':>6}{'processes':>11}{'limit/demand':>14}{'overshoot':>19}{'refused':>9}{'fitted':>8}{'seconds':>9}"
    )
    for calls in (10, 100, 1000):
        lengths = random.Random(calls).choices(range(100, 901), k=calls)
        for processes in (1, 4):
            for share in (1.05, 0.5):
                limit = share * sum(map(cost_of, lengths))
                bill, refused, seconds = run_burst(lengths, processes, limit)
                over = max(0, bill - limit)
                fitted = sum(bill + cost_of(length) <= limit for length in refused)
                figures = f"{f'${over:.4f}':>11}{over / limit:>8.1%}{len(refused):>9}{fitted:>8}{seconds:>9.1f}"
                print(f"{calls:>6}{processes:>11}{share:>14}{figures}", flush=True)


if __name__ == "__main__":
    show_cost_far_from_the_limit()
    show_bursts()
