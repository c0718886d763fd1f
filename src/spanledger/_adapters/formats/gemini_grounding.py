"""Works out what the searches and other look-ups that Google runs for a Gemini model add to the bill."""

from ..._core.facts import Usage
from .gemini_usage import billed_searches, is_billed_by_the_prompt
from .json_values import as_dicts, camel_or_snake, items, text

# Vertex's tools whose fee the price list lacks. They are found in the request, as a reply does not say which searched.
_UNLISTED_TOOLS = ("retrieval", "parallel_ai_search", "exa_ai_search")
_ENTERPRISE_SEARCH = "enterprise_web_search"  # From Gemini 3 on, this tool has the fee of Google Search.


def search_unit(tools: object, model: str | None) -> str | None:
    """Return the unit of a search tool among a request's `tools`, if the price list lacks that tool's fee."""
    for tool in as_dicts(tools):
        for name in _UNLISTED_TOOLS:
            if camel_or_snake(tool, name) is not None:
                return f"{name}_uses"
        if camel_or_snake(tool, _ENTERPRISE_SEARCH) is not None and is_billed_by_the_prompt(model):
            return f"{_ENTERPRISE_SEARCH}_uses"
    return None


class Grounding:
    """The look-ups that the `groundingMetadata` of one reply has shown, over all its candidates and chunks."""

    def __init__(self) -> None:
        self.sources: int | None = None  # How many sources were found. It is None until there is any metadata.
        self.used_own_data = False  # Whether a source came from the app's own data.
        self._queries: set[str] = set()
        self._retrieved = False
        self._used_maps = False

    def read(self, metadata: object) -> None:
        """Add what one `groundingMetadata` object shows."""
        if not metadata:
            return

        for key in ("web_search_queries", "image_search_queries"):
            for query in items(camel_or_snake(metadata, key)):
                if text(query):
                    self._queries.add(query)
        if camel_or_snake(metadata, "retrieval_queries"):
            self._retrieved = True

        chunks = as_dicts(camel_or_snake(metadata, "grounding_chunks"))
        self.sources = (self.sources or 0) + len(chunks)
        for chunk in chunks:
            if chunk.get("maps") is not None:
                self._used_maps = True
            if camel_or_snake(chunk, "retrieved_context") is not None:
                self.used_own_data = True

    def add_fees(self, usage: Usage, model: str | None) -> None:
        """Add the billed look-ups to `usage`."""
        if self._queries:
            usage.web_searches = billed_searches(len(self._queries), model)
        if self._used_maps:
            usage.add_unit("map_searches")
        if self._retrieved:
            usage.add_unit("retrievals")


def split_off_search_results(usage: Usage, tool_tokens: int, *, other_tools_ran: bool) -> list[Usage]:
    """Return the parts of a reply's usage, with what Google Search fetched as a part that is not billed.

    Google says that this text is free, but not which count holds it. We take it to be `tool_tokens`, the count of the
    tools' prompts, so the cost is flagged. If another tool added to that count, all of it is charged.
    """
    if not (usage.web_searches and tool_tokens):
        return [usage]

    usage.add_unit("search_result_tokens", tool_tokens)
    if other_tools_ran or usage.input - tool_tokens <= usage.cache_read:
        return [usage]

    usage.input -= tool_tokens
    return [Usage(input=tool_tokens, stated_cost=0), usage]
