"""The patches on a library's async context managers, which reach the names that an app has already imported."""

from contextlib import asynccontextmanager, nullcontext

from spanledger._patching.context_managers import ContextManagerPatches


async def doubled(wrapped, _, args, kwargs):
    async for value in wrapped(*args, **kwargs):
        yield 2 * value


def patched(connect):
    patches = ContextManagerPatches({})
    patches.apply()
    library = type("Library", (), {"connect": connect})
    patches.wrap(library, "connect", doubled)
    patches.wrap(library, "connect", doubled)
    return patches, library


async def test_a_name_that_was_imported_earlier_is_patched_once_and_restored():
    @asynccontextmanager
    async def connect(value):
        yield value

    patches, _ = patched(connect)
    async with connect(3) as during:
        patches.remove()
    async with connect(3) as after:
        assert (during, after) == (6, 3)


async def test_a_context_manager_that_is_made_in_another_way_is_left_alone_with_a_warning(caplog):
    _, library = patched(nullcontext)
    async with library.connect(3) as value:
        assert value == 3
    assert "connect is no longer made by asynccontextmanager" in caplog.text
