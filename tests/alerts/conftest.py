import pytest
from alert_receiver import receiver

from spanledger._alerts import dispatch, outbox


@pytest.fixture
def hook():
    with receiver() as server:
        yield server


@pytest.fixture(autouse=True)
def own_outboxes(monkeypatch):
    """Each test begins with empty outboxes, whose retries do not pause."""
    monkeypatch.setattr(dispatch, "_deliveries_by_pid", {})
    monkeypatch.setattr(outbox, "RETRY_PAUSES_S", (0,) * len(outbox.RETRY_PAUSES_S))
