"""One worker of a fleet: `budget_worker.py THREADS [LEASE_S]`, with its settings in the environment.

It prints `ready` and waits for a line. Then each thread makes calls until it is refused, and the worker prints the
states of its budget spans.
"""

import json
import sys

import openai
from budget_apps import alerts, goes_through, in_threads
from tracing import Traces

from spanledger._operations import state
from spanledger._support.faults import faults


def call_until_refused():
    while goes_through(client, max_tokens=100):
        pass


traces = Traces()
traces.instrument()
if sys.argv[2:]:
    store = state.current().store
    store._lease_s = float(sys.argv[2])
    store.after_fork()  # which starts it afresh
client = openai.OpenAI(max_retries=0)
print("ready", flush=True)
sys.stdin.readline()
in_threads(int(sys.argv[1]), call_until_refused)
print(json.dumps({"alerts": alerts(traces), "faults": faults}))
