"""A FastAPI service whose tenants have a daily budget by their plan.

    python examples/tenant_service.py
    curl -i http://127.0.0.1:8000/ask -H 'x-api-key: acme-key' --json '{"question": "Where is order 1042?"}'

`/stream` takes the same request and streams its answer. Near its limit a tenant is served by a cheaper model. At the
limit the tenant gets 429 until midnight UTC, while other tenants are still served. The totals outlast the process: run
`spanledger budgets` in the same folder to show and change them.

A scripted provider on loopback plays the model. With `--real` the service uses OpenAI and your OPENAI_API_KEY.
"""

import argparse
from contextlib import asynccontextmanager
from typing import Annotated

import uvicorn
from fastapi import Body, Depends, FastAPI, Header, HTTPException
from fastapi.responses import StreamingResponse
from openai import AsyncOpenAI
from scripted import Reply, scripted_unless
from starlette.datastructures import Headers

import spanledger
from spanledger import Budget
from spanledger.asgi import BudgetMiddleware

# The tenant and its plan come from the credentials. A caller who could name them could spend another's budget.
CALLERS = {"acme-key": {"tenant.id": "acme", "plan": "free"}, "zenith-key": {"tenant.id": "zenith", "plan": "pro"}}
DAILY = {"name": "daily", "per": "tenant.id", "window": "day", "action": "stop", "on_missing_key": "refuse"}
PLANS = [Budget(**DAILY, cost_usd=0.01, when={"plan": "free"}), Budget(**DAILY, cost_usd=20)]


@asynccontextmanager
async def lifespan(app: FastAPI):
    async with AsyncOpenAI() as app.state.openai:
        yield


app = FastAPI(lifespan=lifespan)
app.add_middleware(BudgetMiddleware, attributes=lambda scope: CALLERS.get(Headers(scope=scope).get("x-api-key")))


async def model_request(question: Annotated[str, Body(embed=True)], x_api_key: Annotated[str, Header()]):
    if x_api_key not in CALLERS:
        raise HTTPException(401, "unknown API key")
    try:
        (today,) = await spanledger.account("daily", CALLERS[x_api_key]["tenant.id"]).astatus()
        model = "gpt-4o-mini" if today.used > 0.8 * today.max else "gpt-4o"
    except ConnectionError:  # The store is out, and `on_outage` decides whether the call goes ahead.
        model = "gpt-4o-mini"
    # The reply's token limit is reserved before the call, so parallel requests cannot pass the budget together.
    return {"model": model, "messages": [{"role": "user", "content": question}], "max_completion_tokens": 300}


@app.post("/ask")
async def ask(request: Annotated[dict, Depends(model_request)]):
    async with spanledger.turn("ask") as turn:
        reply = await app.state.openai.chat.completions.create(**request)
    answer = turn.report.present(reply.choices[0].message.content)
    return {"answer": answer, "model": request["model"], "cost_usd": turn.report.usage.cost_usd}


@app.post("/stream")
async def stream(request: Annotated[dict, Depends(model_request)]):
    async def words():
        async with await app.state.openai.chat.completions.create(**request, stream=True) as chunks:
            async for chunk in chunks:
                yield "".join(choice.delta.content or "" for choice in chunk.choices)

    return StreamingResponse(words(), media_type="text/plain")


def script(asked):
    return Reply("Order 1042 left on Monday, and should be with you by Friday.", input=16, output=296)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--real", action="store_true", help="use OpenAI instead of the scripted provider")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    spanledger.instrument(budgets=PLANS)
    with scripted_unless(options.real, script):
        uvicorn.run(app, host="127.0.0.1", port=options.port)


if __name__ == "__main__":
    main()
