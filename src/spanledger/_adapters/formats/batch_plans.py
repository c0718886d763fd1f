"""What the requests in a batch are expected to use. OpenAI's are in a file, so we look at that when it is uploaded."""

import io
import math
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import IO

from ..._core import metering, prompts
from ..._core.facts import Endpoint, Plan, Request, Usage
from ..._support import LOCK, drop
from .base import WireFormat
from .json_values import Json, as_dict, parse, text
from .openai_chat import Chat, Completions, Embeddings
from .openai_responses import Responses

MAX_FILES = 1024
SAMPLE_BYTES = 1 << 20

_FORMATS: dict[str, type[WireFormat]] = {
    "chat/completions": Chat,
    "completions": Completions,
    "embeddings": Embeddings,
    "responses": Responses,
}
_NOWHERE = Endpoint("")

_files: OrderedDict[str, Sequence[Plan]] = OrderedDict()


def of_requests(requests: Iterable[Request], scale: float = 1) -> list[Plan]:
    """Return one plan for each model. `scale` is how many of the batch's requests each of these stands for."""
    sums: dict[str | None, list[float]] = {}
    for request in requests:
        given, written, open_replies = sums.get(request.model, (0, 0, 0))
        sums[request.model] = [
            given + prompts.measure(request.prompt).size,
            written + metering.sure_output(request),
            open_replies + metering.has_open_reply(request) * request.choices,
        ]
    plans = []
    for model, figures in sums.items():
        given, written, open_replies = (math.ceil(figure * scale) for figure in figures)
        usage = Usage(given, written, model=model, input_range=(0, 0))  # The sum is not one long prompt.
        plans.append(Plan(usage, open_replies))
    return plans


def note_upload(file_id: str, content: bytes | IO[bytes]) -> None:
    """Remember what a file of requests is expected to use, going by the whole lines in its first megabyte."""
    lines, size = _first_lines(io.BytesIO(content) if isinstance(content, bytes) else content)
    entries = [as_dict(parse(line)) for line in lines if line.strip()]
    requests = [_request_in(entry) for entry in entries]
    if not requests or None in requests:
        return
    plans = of_requests(filter(None, requests), size / sum(map(len, lines)))
    with LOCK:
        _files[file_id] = plans
        if len(_files) > MAX_FILES:
            drop("batch_files")
            _files.popitem(last=False)


def of_file(file_id: object) -> Sequence[Plan]:
    """Return nothing for a file that this process has not uploaded."""
    return _files.get(text(file_id) or "", ())


def _first_lines(file: IO[bytes]) -> tuple[list[bytes], int]:
    """Return a file's first lines and its size, and leave it at the position that it had."""
    position = file.tell()
    try:
        size = file.seek(0, io.SEEK_END)
        file.seek(0)
        return file.readlines(SAMPLE_BYTES), size
    finally:
        file.seek(position)


def _request_in(entry: Json) -> Request | None:
    wire_format = _FORMATS.get((text(entry.get("url")) or "").removeprefix("/v1").strip("/"))
    return wire_format.request(as_dict(entry.get("body")), _NOWHERE, False) if wire_format else None
