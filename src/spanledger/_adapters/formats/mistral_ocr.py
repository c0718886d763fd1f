"""Reads Mistral's OCR API, which is billed by the page."""

from ..._core.facts import Usage
from .base import WireFormat
from .json_values import Json, as_dict, count


class Ocr(WireFormat):
    """The format of `/ocr`."""

    operation = "ocr"
    provider = "mistral_ai"
    bulky_keys = WireFormat.bulky_keys | {b'"markdown"', b'"image_base64"'}

    def read_body(self, body: Json) -> None:
        reply = self._reply
        self._read_common_fields(body)
        reply.complete = True

        pages = count(as_dict(body.get("usage_info")).get("pages_processed"))
        if pages is None:
            return

        usage = Usage(units={"input_document_pages": pages})
        if body.get("document_annotation"):  # An annotated page costs more, by a rule that the price list lacks.
            usage.add_unit("document_annotations")
        reply.usage = [usage]
        reply.final_usage = True
