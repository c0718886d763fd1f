"""Names the parts of libraries, beyond their public API, by which we tell who sends to a model host."""

from ..._support import Target

LOST = "a total can say that it is exact although calls through it are missing"

SENDING_MODULES = {
    "openai._base_client": "openai",
    "anthropic._base_client": "anthropic",
    "groq._base_client": "groq",
    "httpx._client": "httpx",
    "httpx2._client": "httpx",
    "aiohttp.client": "aiohttp",
    "aiohttp.client_reqrep": "aiohttp",  # aiohttp writes a body, and looks up a name, in tasks of their own.
    "aiohttp.connector": "aiohttp",
    "requests.sessions": "requests",
    "urllib3.connection": "http_client",
    "http.client": "http_client",
    "eventlet.green.http.client": "http_client",
    "botocore.client": "botocore",
    "aiobotocore.client": "botocore",
    "websockets.sync.client": "websockets",
    "websockets.asyncio.client": "websockets",
    "dspy._vendor.lm15.transports._sync": "lm15",
    "dspy._vendor.lm15.transports._async": "lm15",
    "lm15.transports._sync": "lm15",
    "lm15.transports._async": "lm15",
}
"""The name of the library in `_instrument.LIBRARIES` that reads a request, by a module that sends the request."""

IN_PROCESS_SERVERS = frozenset(
    ("httpx._transports.asgi", "httpx._transports.wsgi", "httpx2._transports.asgi", "httpx2._transports.wsgi")
)
"""The modules through which a client calls a web app directly. What that app sends is not the client's request."""

# The public `Channel` classes are abstract, and a channel does not show its target.
_GRPC_MODULES = ("grpc._channel", "grpc.aio._channel")
_GRPC_METHODS = "Channel.unary_unary Channel.unary_stream Channel.stream_unary Channel.stream_stream"
GRPC_NEW_CHANNEL = [Target(module, "Channel.__init__", LOST, package="grpcio") for module in _GRPC_MODULES]
GRPC_NEW_METHOD = [Target(module, _GRPC_METHODS, LOST, package="grpcio") for module in _GRPC_MODULES]

# trio keeps its own reference to the standard socket's `send`, and its public socket class is abstract.
TRIO_SEND = Target("trio._socket", "_SocketType.send", LOST)
TRIO_SOCKET = Target("trio._socket", "_SocketType._sock", LOST)
