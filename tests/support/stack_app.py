"""An app that takes the turns that its argument lists, as JSON. The keys of each are the arguments of `take`."""

import json
import sys
from contextlib import suppress

import openai

import spanledger

client = openai.OpenAI()


def take(name, *, calls=1, model="gpt-4o", budget=None, tenant=None, conversation=None, end="completed", wait=False):
    limits = budget and spanledger.Budget(**budget)
    block = spanledger.turn(name, budget=limits, attributes={"tenant.id": tenant}, conversation_id=conversation)
    with suppress(LookupError, spanledger.BudgetExhausted), block as turn:
        for number in range(calls):
            client.chat.completions.create(model=model, messages=[{"role": "user", "content": name}])
            if wait and number == 0:
                sys.stdin.readline()
        if end == "failed":
            raise LookupError
        if end == "incomplete":
            turn.mark_incomplete("output_truncated")


if __name__ == "__main__":
    for planned in json.loads(sys.argv[1]):
        take(**planned)
