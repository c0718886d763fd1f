"""Traces as Jaeger's query API gives them, which is the API that its web page uses."""

import json
from urllib.parse import urlencode, urlsplit

from stack_programs import eventually, fetch


class Trace:
    def __init__(self, data):
        self.spans = sorted(data["spans"], key=lambda span: span["startTime"])
        for span in self.spans:
            span["tags"] = {tag["key"]: tag["value"] for tag in span["tags"]}
            span["parent"] = next((reference["spanID"] for reference in span["references"] or ()), None)
        known = {span["spanID"] for span in self.spans}
        self.tops = [span for span in self.spans if span["parent"] not in known]

    @property
    def name(self):
        return self.tops[0]["operationName"]

    @property
    def tags(self):
        return self.tops[0]["tags"]

    def named(self, name):
        return [span["tags"] for span in self.spans if span["operationName"] == name]

    def outline(self):
        """A line for each span, indented by its depth. Parallel tools come in the order the model asked for them."""

        def lines(spans, indent):
            if all(span["tags"].get("spanledger.kind") == "tool_call" for span in spans):
                spans = sorted(spans, key=lambda span: span["tags"]["spanledger.path"])
            for span in spans:
                yield indent + span["operationName"]
                yield from lines([child for child in self.spans if child["parent"] == span["spanID"]], indent + "  ")

        return list(lines(self.tops, ""))


def search(stack, service, tags=None):
    return _traces(stack.url(16686), urlencode({"service": service, "tags": json.dumps(tags or {})}))


def wait_for_turns(stack, service, count):
    """The service's traces by name, once `count` of them have their turn. A turn's span is the last to be sent."""

    def arrived():
        found = search(stack, service, {"spanledger.kind": "turn"})
        assert len(found) == count, f"{service} has {len(found)} turns in Jaeger, not {count}"
        return {trace.name: trace for trace in found}

    return eventually(arrived)


def assert_link_finds(alert, names):
    link = urlsplit(alert["annotations"]["jaeger"])
    assert link.path == "/search"

    def found():
        results = sorted(trace.name for trace in _traces(f"http://{link.netloc}", link.query))
        assert results == sorted(names), f"{link.geturl()} finds {results}"

    eventually(found)


def _traces(jaeger, query):
    return [Trace(data) for data in json.loads(fetch(f"{jaeger}/api/traces?{query}&limit=2000"))["data"] or ()]
