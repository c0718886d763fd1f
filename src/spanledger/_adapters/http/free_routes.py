"""Lists the POSTs to a provider that cost nothing. Any other POST that we cannot read is an unmetered call."""

import re

# A path is free if any of its segments is one of these.
_FREE_SEGMENTS = """
    files uploads upload moderations organization organizations auth oauth keys api_keys token traces event_logging
    webhook_endpoints webhooks vaults skills environments memory_stores history_stores tunnels user_profiles compliance
    assistants voice_consents content_provenance_checks roles libraries
"""
# A path is free if it ends in one of these.
_FREE_ENDINGS = """
    count_tokens input_tokens countTokens computeTokens count-tokens count-tokens:rawPredict tokenize detokenize
    tokenize-text cancel pause archive hangup reject refer validate evals agents automations threads items show
    fetchPredictOperation fileSearchStores permissions
"""
_FREE = re.compile(
    rf"/(?:{'|'.join(_FREE_SEGMENTS.split())})(?:[/:]|$)"
    rf"|[/:](?:{'|'.join(_FREE_ENDINGS.split())})/?$"
    r"|/(?:chat/completions|agents|threads|evals)/(?!(?:runs|sessions)$)[^/]+(?:/messages(?:/[^/]+)?)?$"
)
# A POST to one of these objects only changes its settings.
_UPDATE = re.compile(
    r"/(?:vector_stores(?:/[^/]+/files)?|automations|deployments|threads/[^/]+/runs|sessions)/[^/:]+$"
    r"|/sessions/[^/]+/resources(?:/[^/]+)?$"
)
# These look like free uploads, but the provider then reads and embeds the document, for a fee.
_INDEXING = re.compile(r":uploadToFileSearchStore$|/ragFiles:upload$|/libraries/[^/]+/documents(?:/[^/]+/reprocess)?$")
_STORED_CONVERSATION = re.compile(r"/conversations(?:/[^/]+)?$")


def is_free(host: str, path: str) -> bool:
    """Return whether a POST to this path of a provider is known to cost nothing."""
    if _INDEXING.search(path):
        return False
    if _UPDATE.search(path):
        return True
    if "/vector_stores" in path:  # What is put in a vector store is billed by the day.
        return path.endswith("/cancel")
    if _STORED_CONVERSATION.search(path):
        return not host.endswith("mistral.ai")  # At Mistral, a conversation runs a model.
    return _FREE.search(path) is not None
