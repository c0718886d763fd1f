"""Lists the attributes and span names that are known to hold no content.

Only these go to a trace file or to our own exporter. collector-config/collector-archive.yaml has the same two patterns,
and a test checks that they agree.
"""

import re
from functools import lru_cache

_ATTRIBUTES = (
    r"spanledger\..*",
    r"gen_ai\.(operation|provider|agent|workflow|tool)\.name",
    r"gen_ai\.(system|tool\.type|output\.type|usage\..*)",
    r"gen_ai\.request\.(model|stream|max_tokens|choice\.count|temperature|top_p|seed)",
    r"gen_ai\.response\.(model|finish_reasons|time_to_first_chunk)",
    r"openai\.response\.service_tier",
    # OpenInference and OpenLLMetry describe a model call with these.
    r"gen_ai\.completion\.0\.finish_reason",
    r"llm\.(model_name|provider|system|finish_reason|(token_count|usage|cost)\..*)",
    r"embedding\.model_name|openinference\.span\.kind",
    # These say what kind of work a span is, and how it ended.
    r"http\.(route|method|status_code|request\.method|response\.status_code)",
    r"server\.(address|port)|url\.template|rpc\.(service|method)|db\.system(\.name)?|(error|exception)\.type",
    # These say who pays.
    r"(.*[._])?id|tenant|team|feature",
)
ATTRIBUTE_PATTERN = f"^({'|'.join(_ATTRIBUTES)})$"
NAME_PATTERN = r"^[\w./:{}<>*-]{1,100}( [\w./:{}<>*-]{1,100}){0,3}$"
"""Matches up to four words, such as `GET /orders/{id}`. Some libraries name a span with the text of its task."""

_ATTRIBUTE = re.compile(ATTRIBUTE_PATTERN)
_NAME = re.compile(NAME_PATTERN)


@lru_cache(maxsize=1024)
def allows_attribute(name: str) -> bool:
    return _ATTRIBUTE.match(name) is not None


def allows_name(name: str) -> bool:
    return _NAME.fullmatch(name) is not None
