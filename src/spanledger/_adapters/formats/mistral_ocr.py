"""Mistral's OCR, which is billed by the page."""

from ..._core.facts import Usage
from .base import WireFormat
from .json_values import Json, as_dict, count


class Ocr(WireFormat):
    """The format of `/ocr`."""

    operation, provider = "ocr", "mistral_ai"
    bulky_keys = WireFormat.bulky_keys | {b'"markdown"', b'"image_base64"'}

    def read_body(self, body: Json) -> None:
        reply = self._reply
        self._read_identity(body)
        reply.complete = True
        if (pages := count(as_dict(body.get("usage_info")).get("pages_processed"))) is not None:
            reply.usage, reply.final_usage = [Usage(units={"input_document_pages": pages})], True
            if body.get("document_annotation"):  # An annotated page costs more, by a rule that the list lacks.
                reply.usage[0].add_unit("document_annotations")
