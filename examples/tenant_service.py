"""A FastAPI service that gives each tenant a daily budget.

    python examples/tenant_service.py --daily-usd 0.01
    curl -i http://127.0.0.1:8000/ask -H 'x-api-key: acme-key' --json '{"question": "Where is order 1042?"}'

Once a tenant's budget has no room for a call, the tenant gets 429 until midnight UTC, and the others are still served.
To share the budgets between several copies of the service, set SPANLEDGER_STORE_URL to a Redis.

A scripted provider on loopback plays the model. With `--real` the service uses OpenAI and your OPENAI_API_KEY.
"""

import argparse
from contextlib import asynccontextmanager
from typing import Annotated

import uvicorn
from fastapi import Body, FastAPI, Header, HTTPException, Request
from fastapi.responses import JSONResponse
from openai import AsyncOpenAI
from scripted import Reply, scripted_unless

import spanledger

# The tenant comes from the credentials. A caller who could name it could spend another's budget.
TENANTS = {"acme-key": "acme", "zenith-key": "zenith"}


@asynccontextmanager
async def lifespan(app: FastAPI):
    async with AsyncOpenAI() as app.state.openai:
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/ask")
async def ask(question: Annotated[str, Body(embed=True)], x_api_key: Annotated[str, Header()]):
    if x_api_key not in TENANTS:
        raise HTTPException(401, "unknown API key")
    async with spanledger.turn("ask", attributes={"tenant.id": TENANTS[x_api_key]}) as turn:
        # The cap is reserved before the call, so that requests in parallel cannot pass the budget together.
        reply = await app.state.openai.chat.completions.create(
            model="gpt-4o", messages=[{"role": "user", "content": question}], max_completion_tokens=300
        )
    return {
        "answer": turn.report.present(reply.choices[0].message.content),
        "cost_usd": turn.report.usage.cost_usd,
        "left_today_usd": next(use.left for use in turn.report.budgets if use.name == "tenant-daily"),
    }


@app.exception_handler(spanledger.BudgetExhausted)
async def over_budget(request: Request, error: spanledger.BudgetExhausted):
    return JSONResponse({"budget": error.budget, "used": error.used, "max": error.max}, status_code=429)


def script(asked):
    return Reply("Order 1042 left on Monday, and should be with you by Friday.", input=16, output=296)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--real", action="store_true", help="use OpenAI instead of the scripted provider")
    parser.add_argument("--daily-usd", type=float, default=0.01, help="each tenant's budget (default: 0.01)")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    daily = spanledger.Budget(
        name="tenant-daily", per="tenant.id", window="day", cost_usd=options.daily_usd, action="stop"
    )
    spanledger.instrument(budgets=[daily])
    with scripted_unless(options.real, script):
        uvicorn.run(app, host="127.0.0.1", port=options.port)


if __name__ == "__main__":
    main()
