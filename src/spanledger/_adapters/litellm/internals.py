"""Names all that we use of LiteLLM beyond its public API, each with its reason."""

from ..._support import Target

# Each of these says what a user loses without a target. It completes the warning "<module> has no <name>, so ...".
REFUSAL_WRAPPED = "a refusal reaches the app as one of LiteLLM's errors, after its retries"
_UNTRACED = "the calls that it sends from Rust are not traced, and no budget stops them"

_RUST_RELEASE = "1.114"

# Every endpoint of a Router passes through these methods, with its retries and fallbacks. The Router's public methods
# are made on demand, so we cannot patch those.
ROUTE = Target("litellm.router_rust.core", "RustCore._run_sync RustCore._run", REFUSAL_WRAPPED, since=_RUST_RELEASE)
OLD_ROUTE = Target(
    "litellm.router",
    "Router.function_with_fallbacks Router.async_function_with_fallbacks",
    lost=REFUSAL_WRAPPED,
    since="1",
    until=_RUST_RELEASE,
)
RUN_FALLBACKS = Target(
    "litellm.litellm_core_utils.fallback_utils",
    "run_async_function",
    lost="a sync call inside an event loop may lose its turn",
    since=_RUST_RELEASE,
)

# These functions choose between Python and Rust. A callback would hear of a call too, but could not refuse it.
DISPATCH = Target(
    "litellm.rust_bridge.dispatch", "PublicDispatch.run PublicDispatch.arun", _UNTRACED, since=_RUST_RELEASE
)
RUN_NATIVE = Target("litellm.rust_bridge.runtime", "run arun", _UNTRACED, since=_RUST_RELEASE)

# Nothing in a reply from Rust says that it came from the cache, but this function is told.
FINALIZE = Target(
    "litellm.rust_bridge.host.callbacks_legacy_python", "finalize", "its cache hits are charged", since=_RUST_RELEASE
)
