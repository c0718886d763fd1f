"""A message's body is found however its bytes are split."""

from hypothesis import given, settings
from hypothesis import strategies as st

from spanledger._adapters.transports.wire_body import ChunkedWireBody, WireBody

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)
chunks = st.lists(st.lists(st.sampled_from([b"\r\n", b"\n", b"0", b"a;", b" "]), min_size=1).map(b"".join), max_size=5)


def fed(body, wire, step):
    """Feed all of `wire`, checking that the body is complete only with its last byte. Return the content."""
    content = b""
    for start in range(0, len(wire), step):
        assert not body.is_complete
        content += body.feed(wire[start : start + step])
    assert body.is_complete
    assert body.feed(b"1\r\nx\r\n") == b""
    return content


@quick
@given(chunks, st.sampled_from([b"", b";a=b", b" "]), st.sampled_from([b"", b"Sum: 1\r\n"]), st.integers(1, 40))
def test_chunks_are_joined(chunks, extension, trailer, step):
    wire = b"".join(b"%X%b\r\n%b\r\n" % (len(chunk), extension, chunk) for chunk in chunks)
    wire += b"0" + extension + b"\r\n" + trailer + b"\r\n"
    assert fed(ChunkedWireBody(), wire, step) == b"".join(chunks)


@quick
@given(st.binary(), st.integers(1, 40))
def test_a_body_ends_at_its_length(content, step):
    assert fed(WireBody(len(content)), content, step) == content


def test_nothing_is_read_after_a_malformed_size():
    body = ChunkedWireBody()
    assert body.feed(b"2\r\nok\r\n-1\r\nno\r\n0\r\n\r\n") == b"ok"
    assert not body.is_complete
