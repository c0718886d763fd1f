"""Leaves a session of Microsoft's Agent Framework fit to go on from, after a budget has refused its agent's call.

By default a session keeps nothing of a run that fails. Two kinds of session move on with each reply, and would be left
with tool calls that have no results, which providers reject: one that the provider stores, and one that is saved after
each model call.
"""

from collections.abc import Awaitable, Callable
from itertools import takewhile
from typing import Any
from weakref import WeakKeyDictionary

from ...._recorder import RunHandle, is_refusal
from ...._support import contained


class _History:
    """One run's session, and the tool results that the run's latest request would add to it."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self._stored_id_at_start = session.service_session_id
        self._stored_id_at_request = session.service_session_id
        self._tool_results: list[Any] = []

    def note_request(self, messages: list[Any]) -> None:
        latest_first = takewhile(lambda message: message.role == "tool", reversed(messages))
        self._tool_results = list(latest_first)[::-1]
        self._stored_id_at_request = self._session.service_session_id

    async def mend(self, agent: Any) -> None:
        """Save the tool results of a request that got no reply. A stored session goes back to where the run began."""
        if not self._tool_results:
            return

        if self._session.service_session_id == self._stored_id_at_request:
            self._session.service_session_id = self._stored_id_at_start
        if getattr(agent, "require_per_service_call_history_persistence", False):
            for provider in agent.context_providers:
                if getattr(provider, "load_messages", False):  # Only a history provider has this setting.
                    await self._save_results(provider)

    async def _save_results(self, provider: Any) -> None:
        """Save the tool results if the provider's history ends with the calls that they answer."""
        session_id = self._session.session_id
        state = self._session.state.setdefault(provider.source_id, {})
        saved = await provider.get_messages(session_id, state=state)
        unanswered = _call_ids(saved[-1:], "function_call")
        if unanswered & _call_ids(self._tool_results, "function_result"):
            await provider.save_messages(session_id, self._tool_results, state=state)


_histories: WeakKeyDictionary[RunHandle, _History] = WeakKeyDictionary()


def watch_session(run: RunHandle, session: Any) -> None:
    """Remember where the session of an agent's run stands as the run begins."""
    _histories[run] = _History(session)


def note_request(run: RunHandle, messages: list[Any]) -> None:
    """Remember the messages that a run is about to send."""
    history = _histories.get(run)
    if history:
        history.note_request(messages)


def forget_session(run: RunHandle) -> None:
    """Let go of a run's session, as a context can keep the run alive long after its end."""
    _histories.pop(run, None)


async def mend_after_refusal(runner: object, work: Callable[..., Awaitable[Any]], /, *args: Any, **kwargs: Any) -> Any:
    """Await part of a run of `runner`. If a refusal ends it, mend the run's session before the app hears of that."""
    try:
        return await work(*args, **kwargs)
    except Exception as error:
        with contained("mend a history"):
            run = RunHandle.current()
            if run and run.runner is runner and run in _histories and is_refusal(error):
                await _histories[run].mend(runner)
        raise


def _call_ids(messages: list[Any], content_type: str) -> set[str]:
    return {content.call_id for message in messages for content in message.contents if content.type == content_type}
