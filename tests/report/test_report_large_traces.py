"""A report holds one whole trace in memory at a time."""

from report_spans import call, turn

from spanledger._report import trace_store


def test_a_trace_that_comes_back_from_disk_in_parts_gives_the_same_report(reports, monkeypatch):
    root = turn(attributes={"user.id": "ada"})
    tenants = ["acme", "acme", "globex", None]
    calls = [call(root, {"tenant.id": tenants[n % 4]}, model=f"model-{n % 3}", cost=n) for n in range(30)]
    reports.of([*calls, root])
    in_memory = reports.json("--by", "tenant.id,user.id,model")

    monkeypatch.setattr(trace_store, "MAX_IN_MEMORY", 4)
    assert reports.json("--by", "tenant.id,user.id,model") == in_memory
    assert in_memory["total"]["cost_usd"] == sum(range(30))


def test_a_trace_that_does_not_fit_in_memory_is_named(reports, monkeypatch):
    def run_out(*args):
        raise MemoryError

    monkeypatch.setattr("spanledger._report.reader.link_trees", run_out)
    lone_call = call()
    error = " ".join(reports.of([lone_call]).error().split())
    assert f"not enough memory for the trace {lone_call['traceId']}" in error
