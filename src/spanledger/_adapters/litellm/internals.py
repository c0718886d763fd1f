"""All that we use of LiteLLM beyond its public API."""

from ..._support import Target

WRAPPED = "a refusal reaches the app as one of LiteLLM's errors, after its retries"
_UNTRACED = "the calls that it sends from Rust are not traced, and no budget stops them"
_RUST = "1.114"

# Every endpoint of a Router passes these, with its retries and fallbacks. Its public methods are made on demand.
ROUTE = Target("litellm.router_rust.core", "RustCore._run_sync RustCore._run", WRAPPED, _RUST)
OLD_ROUTE = Target(
    "litellm.router", "Router.function_with_fallbacks Router.async_function_with_fallbacks", WRAPPED, "1", _RUST
)
RUN_FALLBACKS = Target(
    "litellm.litellm_core_utils.fallback_utils",
    "run_async_function",
    "a sync call inside an event loop may lose its turn",
    _RUST,
)

# These choose between Python and Rust. A callback would hear of a call too, but could not refuse it.
DISPATCH = Target("litellm.rust_bridge.dispatch", "PublicDispatch.run PublicDispatch.arun", _UNTRACED, _RUST)
RUN_NATIVE = Target("litellm.rust_bridge.runtime", "run arun", _UNTRACED, _RUST)
# Nothing in a reply from Rust says that it came from the cache.
FINALIZE = Target("litellm.rust_bridge.host.callbacks_legacy_python", "finalize", "its cache hits are charged", _RUST)
