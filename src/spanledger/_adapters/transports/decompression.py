"""Decompresses our copy of a response's body, where the app reads the compressed bytes."""

import importlib
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from ..formats.body import COMPACT_BYTES, Body, Decompress

_DETECT_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_STEP_BYTES = 1 << 10  # Not all of the packages can limit their output, so they are given little at a time.

# An app that asks for one of these encodings has one of its packages. Each comes with a way to start a stream.
_PACKAGES_BY_ENCODING: dict[str, dict[str, Callable[[Any], Any]]] = {
    "br": {
        "brotli": lambda module: module.Decompressor().process,
        "brotlicffi": lambda module: module.Decompressor().process,
    },
    "zstd": {
        "compression.zstd": lambda module: module.ZstdDecompressor().decompress,
        "backports.zstd": lambda module: module.ZstdDecompressor().decompress,
        "zstandard": lambda module: module.ZstdDecompressor().decompressobj().decompress,
    },
}


def decompressed(content: bytes, encoding: str | None) -> bytes:
    """Return a whole body without its `Content-Encoding`."""
    decompress = _decompressor_for(encoding)
    if decompress is None:
        return content
    return b"".join(decompress(content))


def decompress_as_it_arrives(body: Body, encoding: str | None) -> None:
    """Have `body` undo a `Content-Encoding`. Call this before its first chunk is added."""
    decompress = _decompressor_for(encoding)
    if decompress is not None:
        body.decompress_with(decompress)


def _decompressor_for(encoding: str | None) -> Decompress | None:
    """Return a decompressor for a `Content-Encoding`, or None if the body is not compressed in a way that we read."""
    encoding = (encoding or "").strip().lower()
    if encoding in ("gzip", "x-gzip", "deflate"):
        return _zlib_decompressor()

    for package, start_stream in _PACKAGES_BY_ENCODING.get(encoding, {}).items():
        with suppress(ImportError):
            module = importlib.import_module(package)
            return _in_steps(start_stream(module))
    return None


def _zlib_decompressor() -> Decompress:
    decompressor = zlib.decompressobj(wbits=_DETECT_GZIP_OR_ZLIB)

    def decompress(data: bytes) -> Iterator[bytes]:
        with suppress(zlib.error):  # A damaged body is the app's to report.
            while True:
                piece = decompressor.decompress(data, COMPACT_BYTES)
                if not piece:
                    return
                yield piece
                data = decompressor.unconsumed_tail

    return decompress


def _in_steps(process: Callable[[bytes], bytes]) -> Decompress:
    def decompress(data: bytes) -> Iterator[bytes]:
        with suppress(Exception):  # Each package has its own error for a damaged body, which is the app's to report.
            for start in range(0, len(data), _STEP_BYTES):
                yield process(data[start : start + _STEP_BYTES])

    return decompress
