"""Carries a turn to MCP servers, through the 2.x and the 1.x releases of the `mcp` package.

The wrappers here only move fields in and out of a request's `_meta`. `mcp_requests.py` says what those mean, and
`mcp_servers.py` which servers get them. The SDK's middleware would be the public way, but on a client it turns the
response cache off, and on a server the app can replace it.
"""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from ..._patching import Arguments, Keywords, argument, with_argument
from ..._patching.context_managers import ContextManagerPatches
from ..._recorder.handoffs import HEADER, REQUEST, Serving
from ..._support import contained
from ..context import attached
from . import mcp_servers
from .mcp_requests import SAMPLING, Meta, context_for_sending, sampling, sending, serving
from .mcp_servers import Server, server_behind, target

_WRITE_STREAM = target("shared.jsonrpc_dispatcher", "JSONRPCDispatcher._write_stream", since="2")
_WRITE_STREAM_V1 = target("shared.session", "BaseSession._write_stream", until="2")
_CARRYING = contained("hand work to an MCP server")


async def _send_request(wrapped: Any, dispatcher: Any, args: Arguments, kwargs: Keywords) -> Any:
    method = argument(args, kwargs, 0, "method")
    async with sending(dispatcher, _server_of(dispatcher), method) as fields:
        if fields:
            with _CARRYING:
                params = argument(args, kwargs, 1, "params") or {}
                meta = {**fields, **_meta_of(params), HEADER: fields[HEADER]}  # The app's own `traceparent` stays.
                args, kwargs = with_argument(args, kwargs, 1, "params", {**params, "_meta": meta})
        return await wrapped(*args, **kwargs)


async def _notify(wrapped: Any, dispatcher: Any, args: Arguments, kwargs: Keywords) -> Any:
    with attached(context_for_sending(_server_of(dispatcher))):
        return await wrapped(*args, **kwargs)


async def _serve_request(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    params = argument(args, kwargs, 2, "params")
    args, kwargs = with_argument(args, kwargs, 2, "params", _without_our_field(params))
    async with serving(_meta_of(params)):
        return await wrapped(*args, **kwargs)


def _run_dispatcher(wrapped: Any, dispatcher: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Wrap the function with which a client answers its server's requests."""
    on_request = argument(args, kwargs, 0, "on_request")

    async def answer(dispatch_context: object, method: str, params: Any) -> Any:
        if method != SAMPLING:
            return await on_request(dispatch_context, method, params)
        with sampling(dispatcher, _meta_of(params)):
            return await on_request(dispatch_context, method, _without_our_field(params))

    args, kwargs = with_argument(args, kwargs, 0, "on_request", answer)
    return wrapped(*args, **kwargs)


def _server_of(dispatcher: object) -> Server:
    return server_behind(_WRITE_STREAM.read(dispatcher))


def _meta_of(params: object) -> Meta:
    """Return the `_meta` of a request's parameters, which a peer may have given any shape."""
    meta = params.get("_meta") if isinstance(params, Mapping) else None
    return meta if isinstance(meta, Mapping) else {}


def _without_our_field(params: Any) -> Any:
    """Return a request's parameters without our id, which a proxy would relay to a host that may not be listed."""
    meta = dict(_meta_of(params))
    if meta.pop(HEADER, None) is None:
        return params
    others = {name: value for name, value in params.items() if name != "_meta"}
    return {**others, "_meta": meta} if meta else others


async def _send_request_v1(wrapped: Any, session: Any, args: Arguments, kwargs: Keywords) -> Any:
    request = argument(args, kwargs, 0, "request")
    method = getattr(request, "root", request).method
    async with sending(session, server_behind(_WRITE_STREAM_V1.read(session)), method) as fields:
        if fields:
            with _CARRYING:
                args, kwargs = with_argument(args, kwargs, 0, "request", _with_fields_v1(request, fields))
        return await wrapped(*args, **kwargs)


async def _serve_request_v1(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    responder = argument(args, kwargs, 0, "message")
    meta = _take_meta_v1(responder)

    # The handler runs in the context of the HTTP request that began its session, which may be another caller's.
    http_request = getattr(responder.message_metadata, "request_context", None)
    headers = getattr(http_request, "headers", None)
    if headers is not None and HEADER not in meta:
        meta = headers

    with nullcontext() if headers is None else Serving(None, REQUEST):
        async with serving(meta) as visit:
            if visit is not None:
                _finish_before_reply(responder, visit)
            return await wrapped(*args, **kwargs)


async def _answer_server_v1(wrapped: Any, session: Any, args: Arguments, kwargs: Keywords) -> Any:
    responder = argument(args, kwargs, 0, "responder")
    if responder.request.root.method != SAMPLING:
        return await wrapped(*args, **kwargs)
    with sampling(session, _take_meta_v1(responder)):
        return await wrapped(*args, **kwargs)


def _with_fields_v1(request: Any, fields: Meta) -> Any:
    """Return a copy of a typed request with these fields in its `_meta`. One that can have none stays as it is."""
    inner = getattr(request, "root", request)
    params = inner.params
    if not hasattr(params, "meta"):
        return request

    meta = params.meta or params.Meta()
    meta = meta.model_copy(update={**fields, **meta.model_extra, HEADER: fields[HEADER]})
    copy = inner.model_copy(update={"params": params.model_copy(update={"meta": meta})})
    return copy if inner is request else request.model_copy(update={"root": copy})


def _take_meta_v1(responder: Any) -> Meta:
    """Return the `_meta` of a request that has come in, and take our id out of the request."""
    extra = getattr(responder.request_meta, "model_extra", None) or {}
    meta = dict(extra)
    extra.pop(HEADER, None)
    return meta


def _finish_before_reply(responder: Any, visit: Serving) -> None:
    """Have the totals go back first, since the method that we wrap also sends the reply."""
    respond = responder.respond

    async def finish_and_respond(response: object) -> None:
        await visit.finish_async()
        await respond(response)

    responder.respond = finish_and_respond


PATCHES = ContextManagerPatches({
    **mcp_servers.TABLE,
    target("shared.jsonrpc_dispatcher", "JSONRPCDispatcher.send_raw_request", since="2"): _send_request,
    target("shared.jsonrpc_dispatcher", "JSONRPCDispatcher.notify", since="2"): _notify,
    target("shared.jsonrpc_dispatcher", "JSONRPCDispatcher.run", since="2"): _run_dispatcher,
    target("shared.session", "BaseSession.send_request", until="2"): _send_request_v1,
    # These three are private. Each is the one place that the requests of every transport pass through.
    target("server.runner", "ServerRunner._on_request", since="2"): _serve_request,
    target("server.lowlevel.server", "Server._handle_request", until="2"): _serve_request_v1,
    target("client.session", "ClientSession._received_request", until="2"): _answer_server_v1,
})  # fmt: skip
