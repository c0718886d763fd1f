"""The CPU time of one level of nested turns, and of one call or tool in a wide turn, at two sizes."""

import time
from contextlib import ExitStack, suppress

from langchain_core.tools import tool
from workloads import Workloads, start_sdk

import spanledger

GENEROUS = spanledger.Budget(cost_usd=1e6, action="stop")
TENANTS = spanledger.Budget(name="tenants", per="tenant.id", cost_usd=1e6, action="stop")
ONE_CALL = spanledger.Budget(model_calls=1, action="stop")


@tool
def search(query: str) -> str:
    """Find nothing."""
    return ""


def nest(levels, work, outermost=None, each=None):
    """Do `work` in each of so many nested turns, and read every turn's report."""
    with ExitStack() as stack:
        turns = [stack.enter_context(spanledger.turn(budget=outermost, attributes={"tenant.id": "acme"}))]
        for _ in range(levels):
            turns.append(stack.enter_context(spanledger.turn(budget=each)))
            with suppress(spanledger.BudgetExhausted):
                work()
    return [turn.report for turn in turns]


def repeat(times, work):
    with spanledger.turn(budget=GENEROUS) as turn:
        for number in range(times):
            work(number)
    return turn.report


def microseconds_each(shape, size):
    start = time.process_time()
    shape(size)
    return (time.process_time() - start) / size * 1e6


def main():
    start_sdk()
    chat = Workloads().chat
    spanledger.instrument()
    chat()

    deep = {
        "empty turns": lambda size: nest(size, lambda: None),
        "a call in each": lambda size: nest(size, chat),
        "the same, under a tenant's budget": lambda size: nest(size, chat, TENANTS),
        "the same, all refused": lambda size: nest(size, chat, ONE_CALL),
        "the same, each with one budget": lambda size: nest(size, chat, each=GENEROUS),
    }
    wide = {
        "calls in one turn": lambda size: repeat(size, lambda number: chat()),
        "tools in one turn": lambda size: repeat(size, lambda number: search.invoke(str(number))),
    }
    for shapes, sizes in ((deep, (200, 2_000)), (wide, (2_000, 20_000))):
        for name, shape in shapes.items():
            figures = [f"{microseconds_each(shape, size):>7,.0f} µs each of {size:,}" for size in sizes]
            print(f"{name:<36}", *figures, flush=True)


if __name__ == "__main__":
    main()
