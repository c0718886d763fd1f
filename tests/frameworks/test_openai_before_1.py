# needs: openai==0.28.1
"""OpenAI's client before release 1 has none of the methods that we patch. It sends through requests."""

import openai
import pytest
from unseen_ways import QUESTION

import spanledger


def test_its_calls_are_counted_and_capped_with_no_warning(provider, traces, caplog):
    spanledger.uninstrument()
    traces.instrument(budgets=[spanledger.Budget(per="all", model_calls=1, action="stop")])
    options = {"api_base": f"{provider.url}/v1", "api_key": "unused", **QUESTION}

    openai.ChatCompletion.create(**options)
    with pytest.raises(spanledger.BudgetExhausted):
        openai.ChatCompletion.create(**options)

    traces.check_bill(provider)
    assert not [record for record in [*caplog.get_records("setup"), *caplog.records] if "not traced" in record.message]
