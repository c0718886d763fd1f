"""Applies budgets to web requests, for `asgi.BudgetMiddleware` and for the `[web]` table.

| Module | Job |
|---|---|
| `serving` | Runs an app with a request's keys in the context |
| `responses` | Passes the app's response on, or answers 429 in its place |
| `headers` | Reads keys from the headers that the settings name |
| `starlette` | Does all this for Starlette and FastAPI apps, with no change to them |
"""
