"""Which requests can be billed, and in which format their usage is. A new format gets a row here."""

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
from ..formats.unmetered import Speech, Unmetered, VectorStoreSearch
from .free_routes import is_free


class Row(NamedTuple):
    """A billable POST."""

    path: str  # a pattern for the end of the path, as clouds and gateways put their own in front
    wire_format: type[WireFormat]
    needs: str  # on a host that we do not know, the keys that its body must have. `a|b` is either.
    distinct: bool = False  # whether the path is evidence enough where the body cannot be read
    name: str | None = None  # in the `routes` setting


_GEMINI = r"(?:models|tunedModels|endpoints)/(?P<model>[^/:]+):"
_BEDROCK = r"model/(?P<model>arn(?::|%3A).+|[^/]+\.[^/]+)/"
_RAW = r"models/(?!count-tokens)(?P<model>[^/:]+):(?:rawPredict|streamRawPredict)"

ROUTE_RULES = (
    Row("(?:chat|agents)/completions", Chat, "messages", True, "openai_chat"),
    Row("completions", Completions, "model|max_tokens prompt", name="openai_completions"),
    Row("responses(?:/compact)?", Responses, "model input|previous_response_id", name="openai_responses"),
    Row("api/embed(?:dings)?", OllamaEmbed, "model input|prompt"),
    Row("embeddings", Embeddings, "model input", name="openai_embeddings"),
    Row("images/(?:generations|edits|variations)", Images, "model|prompt", True),
    Row("audio/transcriptions", Transcriptions, "model", True),
    Row("v1/messages", Messages, "model messages", name="anthropic_messages"),
    Row("v1/messages/batches", AnthropicBatch, "requests"),
    Row("batches", OpenAIBatch, "input_file_id endpoint"),
    Row(_GEMINI + "(?:generateContent|streamGenerateContent)", GenerateContent, "contents", True, "gemini"),
    Row(_GEMINI + "(?:embedContent|batchEmbedContents)", EmbedContent, "content|requests", True),
    Row("publishers/google/models/(?P<model>[^/:]+):predict", Predict, "instances", True),
    Row("publishers/anthropic/" + _RAW, Messages, "messages", True),
    Row("publishers/[^/]+/" + _RAW, Chat, "messages", True),
    Row("interactions", Interactions, "model|agent input|continuation_token"),
    Row("model/(?P<model>.+)/converse(?:-stream)?", Converse, "messages|promptVariables", name="bedrock_converse"),
    Row(_BEDROCK + "invoke(?:-with-response-stream)?", InvokeModel, "", True),
    Row("api/chat", OllamaChat, "model messages", name="ollama"),
    Row("api/generate", OllamaGenerate, "model prompt"),
    Row("ocr", Ocr, "model document"),
    Row("audio/speech", Speech, "model", True),
    Row("vector_stores/[^/]+/search", VectorStoreSearch, "query"),
    Row("(?:audio/translations|fine_tuning/jobs)", Unmetered, "model", True, "unmetered"),
    Row("videos", Unmetered, "model prompt"),
    Row("rerank", Unmetered, "model query documents"),
    Row(_GEMINI + "(?:predictLongRunning|batchGenerateContent|asyncBatchEmbedContent)", Unmetered, "", True),
)

# Requests that can show the usage of earlier work: each with its format, and how such ids begin if they are distinct.
_POLLS: tuple[tuple[str, type[WireFormat], str | tuple[()]], ...] = (
    ("v1/messages/batches/(?P<id>[^/]+)/results", AnthropicBatchResults, "msgbatch_"),
    ("v1/messages/batches/(?P<id>[^/]+)(?:/cancel)?", AnthropicBatch, "msgbatch_"),
    ("batches/(?P<id>[^/]+)(?:/cancel)?", OpenAIBatch, "batch_"),
    ("responses/(?P<id>[^/]+)(?:/cancel)?", Responses, "resp_"),
    ("interactions/(?P<id>[^/]+)(?:/cancel)?", Interactions, ()),
)

_BY_NAME = {row.name: row for row in ROUTE_RULES}
_PATTERNS = [(re.compile(f"/{row.path}/?$"), row) for row in ROUTE_RULES]
_POLL_PATTERNS = [(re.compile(f"/{path}$"), wire_format, prefix) for path, wire_format, prefix in _POLLS]
# One search each, so that other traffic is soon let go.
_ANY_ROW = re.compile("/(?:" + "|".join(row.path.replace("?P<model>", "?:") for row in ROUTE_RULES) + ")/?$")
_ANY_POLL = re.compile("/(?:batches|responses|interactions)/")
_MODEL_IN_PATH = re.compile(r"/(?:deployments|models)/([^/:]+)")
_PLAIN_WORD = re.compile(r"[a-z_-]{1,32}|v\d\w{0,8}")


class Route(NamedTuple):
    """What a request's address says of it."""

    wire_format: type[WireFormat]
    template: str  # the path, without ids
    base: str = ""  # the path in front of the row's part
    model: str | None = None
    stream: bool = False
    poll_id: str | None = None
    row: Row | None = None  # if the body has yet to show that this is a model's route

    def fits(self, body: Json | None) -> bool:
        if self.row is None or body is None:
            return self.row is None or self.row.distinct
        return all(any(key in body for key in keys.split("|")) for keys in self.row.needs.split())


def find(method: str, host: str, path: str) -> Route | None:
    """For a request by any library. Most are not to a model."""
    if method == "POST":
        if named := gateways() and _named(host, path):
            return _of_gateway(named, path)
        known = is_model_host(host)
        if _ANY_ROW.search(path):
            return _billable(path, known)
        if path.endswith("/cancel"):
            return _poll(path, known)
        return Route(Unmetered, template(path)) if known and not is_free(host, path) else None
    return _poll(path, is_model_host(host)) if method == "GET" and _ANY_POLL.search(path) else None


@lru_cache(maxsize=256)
def of_sdk(method: str, url: str) -> Route | None:
    """For a request by a provider's own client, whichever host it goes to. `url` is relative to that."""
    path, method = "/" + url.partition("?")[0].removeprefix("/"), method.upper()
    if method == "GET" or path.endswith("/cancel"):
        return _poll(path, known=True)
    if method != "POST":
        return None
    return _billable(path, known=True) or (None if is_free("", path) else Route(Unmetered, template(path)))


def of_sdk_gateway(route: Route, host: str, path: str) -> Route | None:
    """The `routes` setting can say what a client's request to a path of the app's choosing speaks."""
    return _of_gateway(named, path) if (named := _named(host, path)) else route


def _billable(path: str, known: bool) -> Route | None:
    for pattern, row in _PATTERNS:
        if found := pattern.search(path):
            model = unquote(found["model"]) if pattern.groupindex else None
            stream, base = "stream" in path.rpartition("/")[2].rpartition(":")[2].lower(), path[: found.start()]
            return Route(row.wire_format, template(found[0]), base, model, stream, row=None if known else row)
    return None


def _poll(path: str, known: bool) -> Route | None:
    for pattern, wire_format, prefix in _POLL_PATTERNS:
        if found := pattern.search(path):
            id_ = unquote(found["id"])
            if known or id_.startswith(prefix) or CallHandle.in_background(id_):
                return Route(wire_format, template(found[0]), path[: found.start()], poll_id=id_)
    return None


def _named(host: str, path: str) -> str | None:
    address = host + path.rstrip("/").lower()
    return next((name for pattern, name in gateways() if fnmatchcase(address, pattern)), None)


def _of_gateway(name: str, path: str) -> Route | None:
    return None if name == "none" else Route(_BY_NAME[name].wire_format, template(path), path, model_in(path))


def model_in(path: str) -> str | None:
    """For a body that names none, as on Azure."""
    return unquote(found[1]) if (found := _MODEL_IN_PATH.search(path)) else None


def template(path: str) -> str:
    """Only plain words stay, and an action such as `:predict`."""
    steps, _, action = path.partition(":") if re.fullmatch(r"[^:]*:[A-Za-z]{1,40}", path) else (path, "", "")
    words = [step if _PLAIN_WORD.fullmatch(step) else "{id}" for step in steps.split("/")[:16] if step]
    return "/" + "/".join(words) + f":{action}" * bool(action)
