"""Documents behave alike in every store."""

import sqlite3
import time

from budget_redis import DEADLINE_S

from spanledger._budgets import uptime
from spanledger._budgets.documents import DocumentRequest
from spanledger._budgets.shared import sqlite_sweep
from spanledger._operations.stores import open_store


def use(store, fields=None, **request):
    answer = store.use_document(DocumentRequest("a {name}: é", fields or {}, **request))
    assert answer.wait(DEADLINE_S)
    return answer.result


def test_a_document_is_made_only_by_a_request_that_may_make_it(store_url):
    store = open_store(store_url, "ration")

    assert use(store, {"a": "1"}, ttl_s=60) is None
    assert use(store, wanted=None) is None
    assert use(store, {"b": "2"}, ttl_s=60, creates=True) == {}
    assert use(store, {"a": "1"}, wanted=None) == {"a": "1", "b": "2"}
    assert use(store, {"a": "3"}, wanted=["a", "absent"]) == {"a": "3"}


def test_a_document_can_be_read_and_removed_in_one_step(store_url):
    store = open_store(store_url, "ration")
    use(store, {"a": "1"}, ttl_s=60, creates=True)

    assert use(store, wanted=None, ttl_s=0) == {"a": "1"}
    assert use(store, wanted=None) is None
    assert use(store, {"b": "2"}, wanted=None, ttl_s=60, creates=True) == {"b": "2"}


def test_each_namespace_has_its_own_documents(shared_url):
    use(open_store(shared_url, "ration", "staging"), {"a": "1"}, ttl_s=60, creates=True)

    assert use(open_store(shared_url, "ration"), wanted=None) is None
    assert use(open_store(shared_url, "ration", "staging"), wanted=None) == {"a": "1"}


def test_redis_expires_a_document(redis_server):
    use(open_store(redis_server.url, "ration"), {"a": "1"}, ttl_s=60, creates=True)

    (key,) = redis_server.client.keys()
    assert key.startswith("spanledger:v1:document:")
    assert 0 < redis_server.client.ttl(key) <= 60


def test_memory_expires_a_document(monkeypatch):
    store = open_store(None, "ration")
    use(store, {"a": "1"}, ttl_s=60, creates=True)
    later = uptime.seconds() + 61
    monkeypatch.setattr(uptime, "seconds", lambda: later)

    assert use(store, wanted=None) is None


def test_sqlite_hides_an_expired_document_and_sweeps_it(tmp_path, monkeypatch):
    store = open_store(f"sqlite:///{tmp_path}/b.db", "ration")
    use(store, {"a": "1"}, ttl_s=60, creates=True)
    with sqlite3.connect(tmp_path / "b.db") as db:
        db.execute("UPDATE documents SET expires = ?", [time.time() - 10])
    assert use(store, wanted=None) is None

    later = uptime.seconds() + sqlite_sweep.SWEEP_S + 1
    monkeypatch.setattr(uptime, "seconds", lambda: later)
    use(store)
    assert db.execute("SELECT count(*) FROM document_fields").fetchone() == (0,)
    db.close()
