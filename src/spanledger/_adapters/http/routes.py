"""Decides from a request's method and address whether it can be billed, and which `WireFormat` reads it.

A POST is looked up in this order:

1. The user's `routes` setting, which names the format of an address.
2. `ROUTE_RULES`, by the end of the path. On a host that is not a known provider's, the body must fit the rule too.
3. On a known provider's host, any other path is an unmetered call, unless `free_routes.py` lists it.

A GET, or a POST that cancels something, is looked up in `_POLL_RULES`. All other traffic is left alone.

To meter a new API, write its `WireFormat` and add a `RouteRule` for it to `ROUTE_RULES`. If the API can report usage
in a later request, add a `_PollRule` too. `_launch/bootstrap/_spanledger_http.py` must also know the end of its path.
"""

import re
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote

from ..._core.providers import is_model_host
from ..._recorder import CallHandle, gateways
from ..formats.anthropic_messages import Messages
from ..formats.base import WireFormat
from ..formats.batches import AnthropicBatch, AnthropicBatchResults, OpenAIBatch
from ..formats.bedrock_converse import Converse
from ..formats.bedrock_invoke import InvokeModel
from ..formats.gemini import EmbedContent, GenerateContent, Predict
from ..formats.gemini_interactions import Interactions
from ..formats.json_values import Json
from ..formats.mistral_ocr import Ocr
from ..formats.ollama import OllamaChat, OllamaEmbed, OllamaGenerate
from ..formats.openai_chat import Chat, Completions, Embeddings
from ..formats.openai_media import Images, Transcriptions
from ..formats.openai_responses import Responses
from ..formats.typesafe import SystemOne
from ..formats.unmetered import Speech, Unmetered, VectorStoreSearch
from .free_routes import is_free


class RouteRule(NamedTuple):
    """A rule that recognises one kind of billable POST."""

    path: str
    """A regular expression for the end of the path, as clouds and gateways put segments of their own in front.

    Its only capturing group may be one named `model`, which gives the model's name.
    """

    wire_format: type[WireFormat]

    body_keys: tuple[str, ...] = ()
    """The keys that the body must have if the host is not a known provider's. `a|b` means either key.

    This keeps an app's own `/embeddings` or `/batches` from being taken for a model call.
    """

    path_suffices: bool = False
    """Whether the path is evidence enough on such a host if the body cannot be read, as a streamed upload cannot."""

    name: str | None = None
    """The name by which the `routes` setting selects this format.

    It must also be in `GATEWAY_FORMATS` in `_core/providers.py`.
    """


class _PollRule(NamedTuple):
    """A rule that recognises a request which can show the usage of earlier work."""

    path: str  # A regular expression for the end of the path, whose group `id` is the id of that work.
    wire_format: type[WireFormat]
    id_prefix: str | None = None  # How the provider's ids begin, if that identifies them on an unknown host.


_GEMINI_MODEL = r"(?:models|tunedModels|endpoints)/(?P<model>[^/:]+):"
_BEDROCK_MODEL = r"model/(?P<model>arn(?::|%3A).+|[^/]+\.[^/]+)/"
_RAW_PREDICT = r"models/(?!count-tokens)(?P<model>[^/:]+):(?:rawPredict|streamRawPredict)"

# The first rule whose path matches is used, so a longer path must come before a shorter one that it ends in.
ROUTE_RULES = (
    RouteRule("(?:chat|agents)/completions", Chat, ("messages",), path_suffices=True, name="openai_chat"),
    RouteRule("completions", Completions, ("model|max_tokens", "prompt"), name="openai_completions"),
    RouteRule("responses(?:/compact)?", Responses, ("model", "input|previous_response_id"), name="openai_responses"),
    RouteRule("api/embed(?:dings)?", OllamaEmbed, ("model", "input|prompt")),
    RouteRule("embeddings", Embeddings, ("model", "input"), name="openai_embeddings"),
    RouteRule("images/(?:generations|edits|variations)", Images, ("model|prompt",), path_suffices=True),
    RouteRule("audio/transcriptions", Transcriptions, ("model",), path_suffices=True),
    RouteRule("v1/messages", Messages, ("model", "messages"), name="anthropic_messages"),
    RouteRule("v1/messages/batches", AnthropicBatch, ("requests",)),
    RouteRule("batches", OpenAIBatch, ("input_file_id", "endpoint")),
    RouteRule(
        _GEMINI_MODEL + "(?:generateContent|streamGenerateContent)",
        GenerateContent,
        ("contents",),
        path_suffices=True,
        name="gemini",
    ),
    RouteRule(
        _GEMINI_MODEL + "(?:embedContent|batchEmbedContents)", EmbedContent, ("content|requests",), path_suffices=True
    ),
    RouteRule("publishers/google/models/(?P<model>[^/:]+):predict", Predict, ("instances",), path_suffices=True),
    RouteRule("publishers/anthropic/" + _RAW_PREDICT, Messages, ("messages",), path_suffices=True),
    RouteRule("publishers/[^/]+/" + _RAW_PREDICT, Chat, ("messages",), path_suffices=True),
    RouteRule("interactions", Interactions, ("model|agent", "input|continuation_token")),
    RouteRule(
        "model/(?P<model>.+)/converse(?:-stream)?", Converse, ("messages|promptVariables",), name="bedrock_converse"
    ),
    RouteRule(_BEDROCK_MODEL + "invoke(?:-with-response-stream)?", InvokeModel, path_suffices=True),
    RouteRule("api/chat", OllamaChat, ("model", "messages"), name="ollama"),
    RouteRule("api/generate", OllamaGenerate, ("model", "prompt")),
    RouteRule("ocr", Ocr, ("model", "document")),
    RouteRule("v1/systemone", SystemOne, ("model", "questions")),
    RouteRule("audio/speech", Speech, ("model",), path_suffices=True),
    RouteRule("vector_stores/[^/]+/search", VectorStoreSearch, ("query",)),
    RouteRule("(?:audio/translations|fine_tuning/jobs)", Unmetered, ("model",), path_suffices=True, name="unmetered"),
    RouteRule("videos", Unmetered, ("model", "prompt")),
    RouteRule("rerank", Unmetered, ("model", "query", "documents")),
    RouteRule(
        _GEMINI_MODEL + "(?:predictLongRunning|batchGenerateContent|asyncBatchEmbedContent)",
        Unmetered,
        path_suffices=True,
    ),
)

# The path of each of these must also match `_ANY_POLL`.
_POLL_RULES = (
    _PollRule("v1/messages/batches/(?P<id>[^/]+)/results", AnthropicBatchResults, id_prefix="msgbatch_"),
    _PollRule("v1/messages/batches/(?P<id>[^/]+)(?:/cancel)?", AnthropicBatch, id_prefix="msgbatch_"),
    _PollRule("batches/(?P<id>[^/]+)(?:/cancel)?", OpenAIBatch, id_prefix="batch_"),
    _PollRule("responses/(?P<id>[^/]+)(?:/cancel)?", Responses, id_prefix="resp_"),
    _PollRule("interactions/(?P<id>[^/]+)(?:/cancel)?", Interactions),
)

_RULES_BY_NAME = {rule.name: rule for rule in ROUTE_RULES}
_ROUTE_PATTERNS = [(re.compile(f"/{rule.path}/?$"), rule) for rule in ROUTE_RULES]
_POLL_PATTERNS = [(re.compile(f"/{rule.path}$"), rule) for rule in _POLL_RULES]

# Each of these rules out the app's other traffic with a single search.
_ANY_ROUTE = re.compile("/(?:" + "|".join(rule.path.replace("?P<model>", "?:") for rule in ROUTE_RULES) + ")/?$")
_ANY_POLL = re.compile("/(?:batches|responses|interactions)/")

may_be_poll = _ANY_POLL.search
"""A function of a path or a URL. If it returns None, only a POST to that address can have a route."""

_MODEL_IN_PATH = re.compile(r"/(?:deployments|models)/([^/:]+)")
_PATH_WITH_ACTION = re.compile(r"[^:]*:[A-Za-z]{1,40}")
_PLAIN_WORD = re.compile(r"[a-z_-]{1,32}|v\d\w{0,8}")
_MAX_TEMPLATE_SEGMENTS = 16


class Route(NamedTuple):
    """What the address of a request says about it."""

    wire_format: type[WireFormat]
    template: str  # The path, without its ids.
    base: str = ""  # The part of the path in front of what the rule matched.
    model: str | None = None
    stream: bool = False
    rule_to_confirm: RouteRule | None = None  # Set if the body has yet to show that the request is a model call.
    poll_id: str | None = None  # Set if the request is a poll. It is the id of the earlier work.

    def is_confirmed_by(self, body: Json | None) -> bool:
        """Return whether a request with this body is a model call. `body` is None if it could not be read."""
        rule = self.rule_to_confirm
        if rule is None:
            return True
        if body is None:
            return rule.path_suffices

        for alternatives in rule.body_keys:
            keys = alternatives.split("|")
            if body.keys().isdisjoint(keys):
                return False
        return True


def find(method: str, host: str, path: str) -> Route | None:
    """Return the route of a request that any library sends, or None if it is neither a model call nor a poll."""
    if method == "GET" and _ANY_POLL.search(path):
        return _poll_route(path, is_known_host=is_model_host(host))
    if method != "POST":
        return None

    if gateways():
        format_name = _configured_format(host, path)
        if format_name:
            return _configured_route(format_name, path)

    is_known_host = is_model_host(host)
    if _ANY_ROUTE.search(path):
        return _billable_route(path, is_known_host=is_known_host)
    if path.endswith("/cancel"):
        return _poll_route(path, is_known_host=is_known_host)
    if is_known_host and not is_free(host, path):
        return Route(Unmetered, path_template(path))
    return None


@lru_cache(maxsize=256)
def of_sdk(method: str, url: str) -> Route | None:
    """Return the route of a request that a provider's own client sends, or None if it is free and not a poll.

    `url` is relative to the client's base URL. Whichever host that names is taken to be a provider's.
    """
    path = "/" + url.partition("?")[0].removeprefix("/")
    method = method.upper()
    if method == "GET" or path.endswith("/cancel"):
        return _poll_route(path, is_known_host=True)
    if method != "POST":
        return None

    route = _billable_route(path, is_known_host=True)
    if route is None and not is_free("", path):
        return Route(Unmetered, path_template(path))
    return route


def override_from_settings(route: Route, host: str, path: str) -> Route | None:
    """Return the route that the `routes` setting gives this address, or else `route`.

    An app can have a provider's client send to a path of its own choosing, whose format only the setting can tell.
    """
    format_name = _configured_format(host, path)
    if format_name:
        return _configured_route(format_name, path)
    return route


def model_in_path(path: str) -> str | None:
    """Return the model or deployment that a path names, or None. On Azure, the body need not name one."""
    match = _MODEL_IN_PATH.search(path)
    return unquote(match[1]) if match else None


def path_template(path: str) -> str:
    """Return `path` with `{id}` for each segment that is not a plain word. An action such as `:predict` stays."""
    action = ""
    if _PATH_WITH_ACTION.fullmatch(path):
        path, _, action_name = path.partition(":")
        action = f":{action_name}"

    segments = []
    for segment in path.split("/")[:_MAX_TEMPLATE_SEGMENTS]:
        if _PLAIN_WORD.fullmatch(segment):
            segments.append(segment)
        elif segment:
            segments.append("{id}")
    return "/" + "/".join(segments) + action


def _billable_route(path: str, *, is_known_host: bool) -> Route | None:
    """Return the route by the first of `ROUTE_RULES` that matches, or None."""
    for pattern, rule in _ROUTE_PATTERNS:
        match = pattern.search(path)
        if match is None:
            continue

        base = path[: match.start()]
        model = unquote(match["model"]) if pattern.groupindex else None
        last_word = path.rpartition("/")[2].rpartition(":")[2]
        stream = "stream" in last_word.lower()
        rule_to_confirm = None if is_known_host else rule
        return Route(rule.wire_format, path_template(match[0]), base, model, stream, rule_to_confirm)
    return None


def _poll_route(path: str, *, is_known_host: bool) -> Route | None:
    """Return the route by the first of `_POLL_RULES` that matches, or None.

    On an unknown host, the id must look like a provider's, or belong to a call that this process waits for.
    """
    for pattern, rule in _POLL_PATTERNS:
        match = pattern.search(path)
        if match is None:
            continue

        poll_id = unquote(match["id"])
        is_providers_id = rule.id_prefix is not None and poll_id.startswith(rule.id_prefix)
        if is_known_host or is_providers_id or CallHandle.in_background(poll_id):
            return Route(rule.wire_format, path_template(match[0]), base=path[: match.start()], poll_id=poll_id)
    return None


def _configured_format(host: str, path: str) -> str | None:
    """Return the name of the format that the `routes` setting gives this address, or None."""
    address = host + path.rstrip("/").lower()
    for pattern, format_name in gateways():
        if fnmatchcase(address, pattern):
            return format_name
    return None


def _configured_route(format_name: str, path: str) -> Route | None:
    if format_name == "none":
        return None
    wire_format = _RULES_BY_NAME[format_name].wire_format
    return Route(wire_format, path_template(path), base=path, model=model_in_path(path))
