"""The setting `services`: which hosts it names, and what it says of a bad one."""

import pytest

import spanledger
from spanledger._config.services import is_listed, patterns
from spanledger._operations import state


@pytest.mark.parametrize(
    ("pattern", "listed", "unlisted"),
    [
        ("search.internal", [("search.internal", 80), ("SEARCH.internal.", 9)], [("my.search.internal", 80)]),
        ("Search.Internal:8001", [("search.internal", 8001)], [("search.internal", 80)]),
        ("*.svc.local", [("a.svc.local", 80), ("a.b.svc.local", 1)], [("svc.local", 80), ("asvc.local", 80)]),
        ("*.svc.local:81", [("a.svc.local", 81)], [("a.svc.local", 80), ("a.svc.local.example.com", 81)]),
        ("127.0.0.1:8001", [("127.0.0.1", 8001)], [("localhost", 8001)]),
        ("::1", [("::1", 80), ("[0:0:0:0:0:0:0:1]", 81)], [("::2", 80)]),
        ("[::1]:8001", [("::1", 8001)], [("::1", 80)]),
        ("http://[::1]", [("::1", 80)], [("::1", 81)]),
        ("https://me:secret@gw.example.com/v1?to=http://a", [("gw.example.com", 443)], [("gw.example.com", 80)]),
        ("gw.example.com:4000/v1", [("gw.example.com", 4000)], [("gw.example.com", 443)]),
        ("bücher.example", [("xn--bcher-kva.example", 80)], [("bucher.example", 80)]),
        ("*.com", [("example.com", 443)], [("api.openai.com", 443), ("API.Anthropic.com.", 443)]),
        ("*.azure.com", [("app.azure.com", 443)], [("acme.openai.azure.com", 443)]),
    ],
)
def test_a_pattern_names_its_hosts_and_no_other(pattern, listed, unlisted):
    checked = patterns([pattern])
    assert [address for address in (*listed, *unlisted) if is_listed(checked, *address)] == listed
    assert patterns(checked) == checked


def test_the_variable_is_a_list_with_commas(monkeypatch):
    monkeypatch.setenv("SPANLEDGER_SERVICES", "A.internal, [::1]:8001,http://me:secret@b.internal/x,,[::2],a.internal")
    spanledger.instrument()
    assert state.current().settings.services == ("a.internal", "[::1]:8001", "b.internal:80", "[::2]")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (["*"], "would include model providers"),
        (["*:8001"], "would include model providers"),
        (["search.*"], "a wildcard can only begin a name"),
        (["https://api.openai.com/v1"], "'api.openai.com' is a model provider's"),
        (["10.0.0.0/8"], "is a range of addresses"),
        (["a.internal:http"], "the port of 'a.internal' must be a number"),
        (["a.internal:70000"], "the port of 'a.internal' must be a number"),
        (["redis://me:secret@a.internal"], "must begin with http:// or https://"),
        (["http://me:secret@"], "is not a host"),
        ([":8001"], "is not a host"),
        (["a..b"], "is not a host"),
        ([8001], "expected a list of hosts"),
        ({"a.internal": True}, "expected a list of hosts"),
    ],
)
def test_a_bad_pattern_is_refused_with_its_cause(value, message):
    with pytest.raises(ValueError, match="services") as raised:
        spanledger.instrument(services=value)
    assert message in str(raised.value)
    assert "secret" not in str(raised.value)
