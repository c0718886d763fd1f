"""Estimates what the requests in a batch will use.

The requests of an OpenAI batch are in a file, so that file is sampled when the app uploads it.
"""

import io
import math
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import IO, NamedTuple

from ..._core import metering, prompts
from ..._core.facts import Endpoint, Plan, Request, Usage
from ..._support import LOCK, count_dropped
from .base import WireFormat
from .json_values import Json, as_dict, parse, text
from .openai_chat import Chat, Completions, Embeddings
from .openai_responses import Responses

MAX_FILES = 1024
SAMPLE_BYTES = 1 << 20

_FORMATS_BY_PATH: dict[str, type[WireFormat]] = {
    "chat/completions": Chat,
    "completions": Completions,
    "embeddings": Embeddings,
    "responses": Responses,
}
_NO_ENDPOINT = Endpoint("")

_plans_by_file_id: OrderedDict[str, Sequence[Plan]] = OrderedDict()


@dataclass(slots=True)
class _ExpectedUse:
    """The sums over the requests of a batch that go to one model."""

    input_tokens: float = 0
    output_tokens: int = 0
    open_replies: int = 0  # Replies whose length can only be guessed, and which are not in `output_tokens`.


class _FileSample(NamedTuple):
    """The first lines of a file, and the size of the whole file in bytes."""

    lines: list[bytes]
    file_size: int


def of_requests(requests: Iterable[Request], scale: float = 1) -> list[Plan]:
    """Return one plan for each model. `scale` is how many of the batch's requests each of `requests` stands for."""
    use_by_model: defaultdict[str | None, _ExpectedUse] = defaultdict(_ExpectedUse)
    for request in requests:
        use = use_by_model[request.model]
        use.input_tokens += prompts.measure(request.prompt).size
        use.output_tokens += metering.capped_output(request)
        if metering.has_open_reply(request):
            use.open_replies += request.choices

    plans = []
    for model, use in use_by_model.items():
        usage = Usage(
            input=math.ceil(use.input_tokens * scale),
            output=math.ceil(use.output_tokens * scale),
            model=model,
            input_range=(0, 0),  # The sum must not be priced as one long prompt.
        )
        plans.append(Plan(usage, open_replies=math.ceil(use.open_replies * scale)))
    return plans


def note_upload(file_id: str, content: bytes | IO[bytes]) -> None:
    """Remember what a file of requests is expected to use, going by the whole lines in its first megabyte.

    Nothing is remembered if any of those lines is not a request in a format that we read.
    """
    if isinstance(content, bytes):
        content = io.BytesIO(content)
    sample = _sample_file(content)

    requests = []
    for line in sample.lines:
        if not line.strip():
            continue
        request = _request_in(as_dict(parse(line)))
        if request is None:
            return
        requests.append(request)
    if not requests:
        return

    sample_size = sum(len(line) for line in sample.lines)
    plans = of_requests(requests, scale=sample.file_size / sample_size)
    with LOCK:
        _plans_by_file_id[file_id] = plans
        if len(_plans_by_file_id) > MAX_FILES:
            count_dropped("batch_files")
            _plans_by_file_id.popitem(last=False)


def of_file(file_id: object) -> Sequence[Plan]:
    """Return the plans for an uploaded file. There are none for a file that this process has not uploaded."""
    return _plans_by_file_id.get(text(file_id) or "", ())


def _sample_file(file: IO[bytes]) -> _FileSample:
    """Read a file's first lines and its size, and leave the file at the position that it had."""
    position = file.tell()
    try:
        file_size = file.seek(0, io.SEEK_END)
        file.seek(0)
        return _FileSample(file.readlines(SAMPLE_BYTES), file_size)
    finally:
        file.seek(position)


def _request_in(line: Json) -> Request | None:
    """Return the request on one line of a batch file, or None if we do not read its format."""
    url = text(line.get("url")) or ""
    wire_format = _FORMATS_BY_PATH.get(url.removeprefix("/v1").strip("/"))
    if wire_format is None:
        return None
    return wire_format.request(as_dict(line.get("body")), _NO_ENDPOINT, stream=False)
