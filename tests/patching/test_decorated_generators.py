"""A decorated generator behaves as it does undecorated, whatever is sent or thrown into it."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from json_values import seeded

import spanledger

each_decorator = pytest.mark.parametrize("decorate", [spanledger.turn("work"), spanledger.tool], ids=["turn", "tool"])
MOVES = st.lists(st.sampled_from([None, "value", "stop", ValueError, KeyError, LookupError, "close"]), max_size=6)


def echo(log):
    try:
        while True:
            try:
                log.append(sent := (yield len(log)))
                if sent == "stop":
                    return "result"
            except ValueError:
                log.append("went on")
    except KeyError:
        log.append("gave up")
    finally:
        log.append("closed")


async def echo_async(log):
    try:
        while True:
            try:
                log.append(sent := (yield len(log)))
                if sent == "stop":
                    return
            except ValueError:
                log.append("went on")
    except KeyError:
        log.append("gave up")
    finally:
        log.append("closed")


def play(function, moves):
    log = []
    items, prefix = function(log), "a" * ("async" in function.__name__)
    for move in [None, *moves, "close"]:
        name, arguments = ("close", ()) if move == "close" else ("throw" if isinstance(move, type) else "send", [move])
        try:
            result = getattr(items, prefix + name)(*arguments)
            log.append(result.send(None) if prefix else result)
        except Exception as error:
            log.append(repr(error))
    return log


@each_decorator
@pytest.mark.parametrize("function", [echo, echo_async])
@seeded
@given(moves=MOVES)
def test_any_sequence_of_moves_gives_the_same_results(decorate, function, moves, traces):
    assert play(decorate(function), moves) == play(function, moves)


@each_decorator
@pytest.mark.parametrize(("error", "outcome"), [(ValueError, "completed"), (KeyError, "failed")])
async def test_a_context_manager_rolls_back(decorate, error, outcome, traces):
    log = []

    @contextlib.contextmanager
    @decorate
    def transaction():
        try:
            yield
        except ValueError:
            log.append("rolled back")

    @contextlib.asynccontextmanager
    @decorate
    async def async_transaction():
        try:
            yield
        except ValueError:
            log.append("rolled back")

    with contextlib.suppress(KeyError), transaction():
        raise error
    with contextlib.suppress(KeyError):
        async with async_transaction():
            raise error
    assert log == ["rolled back"] * 2 * (error is ValueError)
    assert [span["outcome"] for span in traces.spans] == [outcome] * 2
