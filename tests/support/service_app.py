"""A service and a gateway, behind each server that is named on the command line. It prints their ports as JSON.

`/work` makes model calls before it replies, `/stream` while it does, and `/forward` passes its request's headers on.
FastAPI also has the gateways, and with `--instrument` a route `/seen` for what the process has traced.
"""

import asyncio
import json
import os
import socket
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl
from wsgiref.simple_server import make_server

import requests

import spanledger

PROVIDER = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
HOST = "127.0.0.1"


def ask(model="gpt-4o", **fields):
    body = {"model": model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 100, **fields}
    return requests.post(PROVIDER, json=body)


def chunks(query):
    """Make as many calls as the query asks for, and swallow any refusal."""
    for _ in range(int(query.get("calls", 0))):
        yield b"."
        with suppress(spanledger.BudgetExhausted):
            ask()


def reply(route, query, headers):
    """Return a whole body, or else a stream."""
    if route == "stream":
        return chunks(query)
    if route == "forward":
        return requests.get(query["to"], headers={name: value for name, value in headers if name != "host"}).content
    return b"".join(chunks(query))


def fastapi_app():
    import fastapi
    import httpx2
    from fastapi.responses import JSONResponse, Response, StreamingResponse
    from opentelemetry import context, propagate

    app = fastapi.FastAPI()

    @app.get("/seen")
    def seen():
        spans = [
            {"name": span.name, "kind": span.raw.kind.name, "attributes": span.attributes}
            | {"trace": span.raw.context.trace_id, "parent": span.raw.parent and span.raw.parent.span_id}
            for span in traces.spans
        ]
        traces.clear()
        return {"spans": spans, "cost": sum(value for _, value in traces.points("spanledger.cost"))}

    @app.get("/extracting")
    def extracting(request: fastapi.Request):
        """Replace the context, as OpenTelemetry's instrumentations for servers do."""
        token = context.attach(propagate.extract(request.headers))
        try:
            return Response(reply("work", request.query_params, ()))
        finally:
            context.detach(token)

    @app.websocket("/socket")
    async def on_socket(websocket: fastapi.WebSocket):
        await websocket.accept()
        await websocket.send_text(ask().text)
        await websocket.close()

    @app.get("/{route}")
    def serve(route: str, request: fastapi.Request):
        body = reply(route, request.query_params, request.headers.items())
        return Response(body) if isinstance(body, bytes) else StreamingResponse(body)

    @app.post("/passing/chat/completions")
    async def passing(request: fastapi.Request):
        upstream = httpx2.AsyncClient()
        response = await upstream.send(upstream.build_request("POST", PROVIDER, json=await request.json()), stream=True)

        async def body():
            async for chunk in response.aiter_bytes():
                yield chunk
            await upstream.aclose()

        return StreamingResponse(body(), response.status_code, media_type=response.headers["content-type"])

    @app.post("/{kind}/chat/completions")
    def gateway(kind: str, body: dict):
        if kind == "falling_back":
            response = ask(**body)
            return (response if response.ok else ask(**body | {"model": "gpt-4o-mini"})).json()
        if kind == "aliasing":
            return ask(**body | {"model": "gpt-4o"}).json() | {"model": body["model"]}

        first = ask("gpt-4o-mini").json()
        if kind == "blocking":
            return JSONResponse({"error": {"message": "blocked"}}, 400)
        answer = ask(**body).json()
        for name in ("prompt_tokens", "completion_tokens"):
            answer["usage"][name] += {"guarding": 0, "summing": first["usage"][name], "inventing": 7}[kind]
        return answer

    return app


def run_uvicorn(app, listener, **options):
    import uvicorn

    uvicorn.Server(uvicorn.Config(app, log_level="warning", **options)).run([listener])


def serve_fastapi(listener):
    run_uvicorn(fastapi_app(), listener)


def serve_starlette(listener):
    """Without uvicorn's middleware, only the hook on Starlette sees the request."""
    from starlette.applications import Starlette
    from starlette.routing import Mount

    run_uvicorn(Starlette(routes=[Mount("/", fastapi_app())]), listener, proxy_headers=False)


def serve_asgi(listener):
    async def app(scope, receive, send):
        if scope["type"] == "http":
            headers = [(name.decode(), value.decode()) for name, value in scope["headers"]]
            body = reply(scope["path"][1:], dict(parse_qsl(scope["query_string"].decode())), headers)
            await send({"type": "http.response.start", "status": 200})
            for chunk in [body] if isinstance(body, bytes) else body:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await send({"type": "http.response.body"})

    run_uvicorn(app, listener)


def serve_flask(listener):
    import flask
    from werkzeug.serving import make_server

    app = flask.Flask(__name__)

    @app.get("/<route>")
    def serve(route):
        return reply(route, flask.request.args, [(name.lower(), value) for name, value in flask.request.headers])

    make_server(HOST, 0, app, threaded=True, fd=listener.fileno()).serve_forever()


def configure_django():
    from django.conf import settings
    from django.http import HttpResponse, StreamingHttpResponse
    from django.urls import path

    def serve(request, route):
        body = reply(route, request.GET, [(name.lower(), value) for name, value in request.headers.items()])
        return HttpResponse(body) if isinstance(body, bytes) else StreamingHttpResponse(body)

    settings.configure(ROOT_URLCONF=(path("<route>", serve),), ALLOWED_HOSTS=[HOST])


def serve_django(listener):
    from django.core.wsgi import get_wsgi_application
    from werkzeug.serving import make_server

    make_server(HOST, 0, get_wsgi_application(), threaded=True, fd=listener.fileno()).serve_forever()


def serve_django_asgi(listener):
    from django.core.asgi import get_asgi_application

    run_uvicorn(get_asgi_application(), listener, proxy_headers=False)


def serve_wsgiref(listener):
    def app(environ, start_response):
        headers = [(name[5:].lower().replace("_", "-"), environ[name]) for name in environ if name.startswith("HTTP_")]
        headers = [
            (name, value) for name, value in headers if name != "proxy"
        ]  # The process's variables are there too.
        body = reply(environ["PATH_INFO"][1:], dict(parse_qsl(environ["QUERY_STRING"])), headers)
        start_response("200 OK", [])
        return [body] if isinstance(body, bytes) else body

    server = make_server(HOST, 0, app)
    server.socket = listener
    server.serve_forever()


def serve_aiohttp(listener):
    from aiohttp import web

    async def serve(request):
        headers = [(name.lower(), value) for name, value in request.headers.items()]
        body = reply(request.match_info["route"], request.query, headers)
        if isinstance(body, bytes):
            return web.Response(body=body)
        response = web.StreamResponse()
        await response.prepare(request)
        for chunk in body:
            await response.write(chunk)
        return response

    app = web.Application()
    app.router.add_get("/{route}", serve)
    web.run_app(app, sock=listener, handle_signals=False, print=None)


def serve_http_server(listener):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            route, _, query = self.path[1:].partition("?")
            body = reply(route, dict(parse_qsl(query)), [(name.lower(), value) for name, value in self.headers.items()])
            self.send_response_only(200)
            self.end_headers()
            self.wfile.writelines([body] if isinstance(body, bytes) else body)

    server = ThreadingHTTPServer((HOST, 0), Handler, bind_and_activate=False)
    server.socket = listener
    server.serve_forever()


def serve_a2a(listener):
    """An agent that makes one call for each message, and keeps its task open for the next."""
    from a2a.helpers import new_task_from_user_message
    from a2a.server.agent_execution import AgentExecutor
    from a2a.server.request_handlers import DefaultRequestHandler
    from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
    from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
    from a2a.types import AgentCard, AgentInterface
    from starlette.applications import Starlette

    class Executor(AgentExecutor):
        async def execute(self, context, queue):
            if context.current_task is None:
                await queue.enqueue_event(new_task_from_user_message(context.message))
            await asyncio.to_thread(ask)
            await TaskUpdater(queue, context.task_id, context.context_id).requires_input()

        async def cancel(self, context, queue):
            raise NotImplementedError

    url = f"http://{HOST}:{listener.getsockname()[1]}/rpc"
    card = AgentCard(supported_interfaces=[AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version="1.0")])
    handler = DefaultRequestHandler(Executor(), InMemoryTaskStore(), card)
    run_uvicorn(Starlette(routes=[*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/rpc")]), listener)


if __name__ == "__main__":
    if "--instrument" in sys.argv:
        from opentelemetry import trace
        from tracing import Traces

        traces = Traces()
        traces.instrument()
        trace.set_tracer_provider(traces.tracer_provider)

    if "django" in sys.argv:
        configure_django()

    listeners = {name: socket.create_server((HOST, 0)) for name in sys.argv[1:] if name != "--instrument"}
    for name, listener in listeners.items():
        threading.Thread(target=globals()[f"serve_{name}"], args=(listener,), daemon=True).start()
    print(json.dumps({name: listener.getsockname()[1] for name, listener in listeners.items()}), flush=True)
    sys.stdin.read()
