"""Reads the type of output that a request asks for, as OpenTelemetry's conventions name it."""

from .json_values import as_dict, items, text

TEXT = "text"
JSON = "json"
IMAGE = "image"
SPEECH = "speech"

# Text comes last, so that a request for both media and text is named for the media.
_TYPE_BY_MODALITY = {"image": IMAGE, "audio": SPEECH, "text": TEXT}


def of_format(response_format: object) -> str | None:
    """Return the output type for an object such as `{"type": "json_schema"}`."""
    name = text(as_dict(response_format).get("type")) or ""
    if name.startswith("json"):
        return JSON
    return _TYPE_BY_MODALITY.get(name)


def of_config(config: object) -> str | None:
    """Return the output type for an object such as `{"format": {"type": "json_schema"}}`."""
    return of_format(as_dict(config).get("format"))


def of_modalities(modalities: object) -> str | None:
    """Return the output type for a list such as `["text", "audio"]`, in upper or lower case."""
    wanted = [modality.lower() for modality in items(modalities) if isinstance(modality, str)]
    for modality, output_type in _TYPE_BY_MODALITY.items():
        if modality in wanted:
            return output_type
    return None


def of_mime_type(mime_type: object) -> str | None:
    """Return the output type for a name such as `application/json`."""
    name = (text(mime_type) or "").lower()
    if name.endswith("json"):
        return JSON
    return _TYPE_BY_MODALITY.get(name.partition("/")[0])


def most_specific(*named_types: str | None) -> str | None:
    """Return one output type for a request that names its output in several places."""
    for output_type in (IMAGE, SPEECH, JSON, TEXT):
        if output_type in named_types:
            return output_type
    return None
