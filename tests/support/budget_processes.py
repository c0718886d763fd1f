"""A worker in a process of its own, which drives its store directly. It runs the expressions that a test sends it."""

import json
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from budget_redis import DEADLINE_S
from budget_stores import line, reserve, settle, worker

from spanledger import Budget
from spanledger._budgets.records import CounterId
from spanledger._core.budget import Amounts
from spanledger._support.faults import faults


class WorkerProcess:
    """`prelude` is code that runs before spanledger is imported."""

    def __init__(self, path, *, limit=10, prelude=""):
        code = f"{prelude}\nimport sys, budget_processes\nbudget_processes.serve(sys.argv[1], int(sys.argv[2]))"
        self._process = subprocess.Popen(
            [sys.executable, "-c", code, path, str(limit)],
            cwd=Path(__file__).parent,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def send(self, expression):
        print(expression, file=self._process.stdin, flush=True)

    def result(self):
        return json.loads(self._process.stdout.readline())

    def run(self, expression):
        self.send(expression)
        return self.result()

    def end(self):
        self._process.communicate(timeout=DEADLINE_S)

    def kill(self):
        self._process.kill()
        self._process.wait()
        self._process.stdout.close()
        self._process.stdin.close()


class Calls:
    """Makes calls under one budget for all."""

    def __init__(self, path, limit):
        self.start_afresh(path, limit)

    def start_afresh(self, path, limit):
        self.folder = Path(path).parent
        self.store = worker(f"sqlite:///{path}")
        self.budget = Budget(name="all", per="all", model_calls=limit, tokens=10**9, action="stop")

    def make(self, count):
        """Return how many went through."""
        return sum(self._call() for _ in range(count))

    def make_while_reading(self, count):
        """Make calls while another thread reads every file in the folder, again and again."""
        done = threading.Event()

        def read_until_done():
            while not done.is_set():
                self.read_folder()

        threading.Thread(target=read_until_done).start()
        made = self.make(count)
        done.set()
        return made

    def read_folder(self):
        for file in self.folder.iterdir():
            with suppress(FileNotFoundError), file.open("rb") as opened:
                opened.read(100)

    def used(self):
        answer = self.store.read(CounterId.at(self.budget, None, 0))
        assert answer.wait(DEADLINE_S)
        return answer.result.used.model_calls

    def _call(self):
        lines = [line(self.store, self.budget)]
        granted = reserve(self.store, lines, Amounts(tokens=9, model_calls=1))
        if granted:
            settle(self.store, lines, Amounts(tokens=5, model_calls=1))
        return granted


def serve(path, limit):
    names = {**vars(sys.modules["__main__"]), "calls": Calls(path, limit), "faults": faults}
    for expression in sys.stdin:
        print(json.dumps(eval(expression, names)), flush=True)
