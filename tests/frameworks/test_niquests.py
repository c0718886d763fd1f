# needs: niquests
"""niquests installs urllib3-future under the name `urllib3`. That fork sends without `http.client`."""

import json

import niquests
import pytest
import urllib3
from scripted_provider import Reply
from unseen_ways import BODY, CHAT, QUESTION

import spanledger
from spanledger import Budget, BudgetExhausted

STREAM_BODY = json.dumps({**QUESTION, "stream": True, "stream_options": {"include_usage": True}})


def whole(url):
    with niquests.Session() as session:
        session.post(url, json=QUESTION).json()


def by_lines(url):
    with niquests.Session() as session:
        list(session.post(url, data=STREAM_BODY, stream=True).iter_lines())


def from_an_iterator(url):
    with urllib3.PoolManager() as manager:
        manager.request("POST", url, body=iter([BODY]), headers={"Content-Length": str(len(BODY))})


@pytest.mark.parametrize("send", [whole, by_lines, from_an_iterator])
def test_a_call_is_counted_once_and_a_budget_stops_the_next(send, provider, traces):
    provider.play(Reply(input=70, output=30))
    with spanledger.turn(budget=Budget(model_calls=1, action="stop")) as turn:
        send(provider.url + CHAT)
        with pytest.raises(BudgetExhausted):
            send(provider.url + CHAT)

    usage = turn.report.usage
    assert (usage.model_calls, usage.input_tokens, usage.output_tokens, usage.exact) == (1, 70, 30, True)
    assert len(provider.requests) == 1
