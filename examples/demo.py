"""A LangChain support agent that knows nothing of spanledger.

    spanledger run --budget model_calls=4 python examples/demo.py

It takes three turns. The first finishes, with a side call on a cheaper model. The second fails in a tool, after its
model calls were billed. The third takes five model calls, and so goes over the budget.

A scripted provider on loopback plays the model. With `--real` the agent uses OpenAI and your OPENAI_API_KEY, which
costs a few cents, and the model decides how each turn goes.
"""

import argparse

from langchain.agents import create_agent
from langchain.tools import tool
from langchain_openai import ChatOpenAI
from scripted import Reply, scripted_unless

TURNS = {
    "answer": "Where is order 1042, and what does the help centre say about late parcels?",
    "refund": "Look up order 2077 and refund it.",
    "audit": "Check orders 1, 2, 3 and 4, one at a time, and tell me which are late.",
}

TENANTS = {"answer": "acme", "refund": "globex", "audit": "acme"}

SCRIPT = {
    TURNS["answer"]: [
        Reply(tools=[("find_order", {"number": 1042}), ("search_help", {"topic": "late parcels"})], input=412),
        Reply("Order 1042 left on Monday. If it is not with you by Friday, we send it again.", input=538),
    ],
    TURNS["refund"]: [
        Reply(tools=[("find_order", {"number": 2077})], input=398),
        Reply(tools=[("refund", {"number": 2077})], input=455),
    ],
    TURNS["audit"]: [
        *(Reply(tools=[("find_order", {"number": n})], input=350 + 60 * n) for n in (1, 2, 3, 4)),
        Reply("None of the four is late.", input=650),
    ],
}


def script(asked):
    if not asked.tools:
        return Reply("A parcel that is five days late is sent again, free.", input=1840)
    return SCRIPT[asked.question][asked.rounds]


@tool
def find_order(number: int) -> str:
    """Look up the state of an order."""
    return f"Order {number} was shipped on Monday."


@tool
def search_help(topic: str) -> str:
    """Find what the help centre says about a topic."""
    article = "Parcels take two to four working days. One that is five days late is sent again at no charge."
    return ChatOpenAI(model="gpt-4o-mini").invoke(f"Shorten this to what it says about {topic}: {article}").text


@tool
def refund(number: int) -> str:
    """Refund an order."""
    raise ConnectionError("the payment service is down")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    provider = parser.add_mutually_exclusive_group()
    provider.add_argument("--real", action="store_true", help="use OpenAI instead of the scripted provider")
    provider.add_argument("--bill", metavar="FILE", help="save the scripted provider's bill, for spanledger reconcile")
    args = parser.parse_args()
    with scripted_unless(args.real, script, args.bill):
        for name, question in TURNS.items():
            agent = create_agent(ChatOpenAI(model="gpt-4o"), [find_order, search_help, refund], name=name)
            print(f"> {question}")
            config = {"metadata": {"tenant.id": TENANTS[name]}}
            try:
                print(agent.invoke({"messages": [("user", question)]}, config)["messages"][-1].text)
            except ConnectionError as error:
                print(f"Sorry, {error}.")


if __name__ == "__main__":
    main()
