"""How many calls a second one process can put through a shared store, and how long `budgets list` takes.

A call is a reservation and a settlement under a tenant's stop budget, with no client and no span around them. Redis
runs on this machine, behind a proxy that holds each answer back.
"""

import asyncio
import multiprocessing
import selectors
import socket
import subprocess
import sys
import time
from collections import deque
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from budget_fleets import RedisCluster
from budget_redis import RedisServer

from spanledger import Budget
from spanledger._budgets import resolve
from spanledger._budgets.reservation import Reservation
from spanledger._core.budget import Amounts, Need
from spanledger._operations.stores import open_store
from spanledger._support import event_loops

DAILY = Budget(name="daily", per="tenant.id", window="day", cost_usd=1000, action="stop")
EVERYONE = Budget(name="everyone", per="all", model_calls=10**9, action="stop")
CALL = Amounts(3_500_000, 1100, 1000, 100, 1)
KEYS = 100_000


def relay(listener, port, delay_s):
    """Passes bytes to Redis at once, and back `delay_s` later."""
    selector, due = selectors.SelectSelector(), deque()  # The others round a timeout up to a millisecond.
    selector.register(listener, selectors.EVENT_READ)
    while True:
        for found, _ in selector.select(max(0, due[0][0] - time.monotonic()) if due else None):
            if found.fileobj is listener:
                near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for source, target, late_s in ((near, far, 0), (far, near, delay_s)):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    selector.register(source, selectors.EVENT_READ, (target, late_s))
            elif not (data := found.fileobj.recv(1 << 20)):
                selector.unregister(found.fileobj)
            elif found.data[1]:
                due.append((time.monotonic() + found.data[1], found.data[0], data))
            else:
                found.data[0].sendall(data)
        while due and due[0][0] <= time.monotonic():
            _, target, data = due.popleft()
            target.sendall(data)


def at_a_distance(server, delay_s):
    listener = socket.create_server(("127.0.0.1", 0))
    multiprocessing.get_context("fork").Process(
        target=relay, args=(listener, server.port, delay_s), daemon=True
    ).start()
    return f"redis://127.0.0.1:{listener.getsockname()[1]}"


async def call(store, budgets, tenant):
    applied, keys = [], resolve.KeySource({"tenant.id": tenant}.get, {}, 1)
    resolve.add(applied, budgets, keys, resolve.BudgetOwner(0, inferred=False))
    reservation = Reservation(applied, store, Need(CALL, CALL))
    await event_loops.wait(reservation.reserve(enforce=True, wrapping_up=False).pending)
    assert reservation.refusal is None
    reservation.settle(CALL)


def seconds_for(url, *, calls, at_once, tenants, budgets=(DAILY,)):
    store, numbers, groups = open_store(url, "refuse"), iter(range(calls)), [(budget,) for budget in budgets]

    async def caller():
        for number in numbers:
            await call(store, groups, f"tenant-{number % tenants}")

    async def all_callers():
        await call(store, groups, "tenant-0")  # which connects
        began = time.perf_counter()
        await asyncio.gather(*(caller() for _ in range(at_once)))
        store.flush()
        return time.perf_counter() - began

    return asyncio.run(all_callers())


def show_rates(label, url, **options):
    rates = []
    for calls, at_once, tenants in ((500, 1, 1), (10_000, 200, 10), (10_000, 200, 1000)):
        runs = sorted(seconds_for(url, calls=calls, at_once=at_once, tenants=tenants, **options) for _ in range(3))
        rates.append(f"{calls / runs[1]:>7,.0f}")
    print(f"{label:34}", *rates, flush=True)


def show_listing(label, url, server=None):
    seconds_for(url, calls=KEYS, at_once=200, tenants=KEYS)
    if server:
        server.client.slowlog_reset()
        server.client.config_set("slowlog-log-slower-than", 100)  # µs, which leaves out the commands inside a script
        server.client.config_set("slowlog-max-len", 10**6)
    times = []
    for options in ([], ["--json"]):
        command = [Path(sys.executable).with_name("spanledger"), "budgets", "list", "--store", url, *options]
        began = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - began)
    print(f"{label}: list of {KEYS:,} keys takes {times[0]:.1f} s, and {times[1]:.1f} s as JSON", flush=True)
    if server:
        server.client.config_set("slowlog-log-slower-than", -1)
        runs = (entry for entry in server.client.slowlog_get(10**6) if "EVALSHA" in str(entry["command"]))
        steps = sorted(entry["duration"] / 1000 for entry in runs)
        print(f"  Redis' median step of it takes {steps[len(steps) // 2]:.1f} ms, and its longest {steps[-1]:.0f} ms")


def main():
    print("Calls a second: one at a time; 200 at once for 10 tenants; 200 at once for 1,000 tenants")
    with RedisServer() as server, TemporaryDirectory() as folder:
        show_rates("Redis, 1 ms away", at_a_distance(server, 0.001))
        show_rates("SQLite", f"sqlite:///{folder}/rates.db")
        with RedisCluster() as cluster:
            show_rates("Cluster, on loopback", cluster.url)
            show_rates("The same, with a budget per all", cluster.url, budgets=(DAILY, EVERYONE))
        far = seconds_for(at_a_distance(server, 0.05), calls=60, at_once=60, tenants=60)
        print(f"60 calls at once, Redis 50 ms away: {far:.2f} s")
        server.client.flushall()
        show_listing("Redis", server.url, server)
        show_listing("SQLite", f"sqlite:///{folder}/keys.db")


if __name__ == "__main__":
    main()
