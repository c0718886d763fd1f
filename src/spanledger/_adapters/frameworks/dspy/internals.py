"""Makes the targets in DSPy, and names all that we use of it beyond its public API, with reasons."""

import sys

from ...._support import Target
from ..internals import DSPY
from ..packages import NO_LIMIT, NO_TURN, REFUSAL_SHOWN

NO_SIDE_CALLS = "a call by an RLM's code may decide the run's outcome"
NOT_STOPPED = "an evaluation or an optimiser may go on after a refusal, and look finished"


def target(module: str, names: str, lost: str = NO_TURN) -> Target:
    """Return a target in DSPy 3.5 or later. The agents of earlier releases have other loops, tools and results."""
    return DSPY.target(module, names, lost)._replace(since="3.5")


# The result says only that the answer was forced, and not why. If no answer can be forced, there is no result.
FORCED_SUBMIT = target("dspy.predict.react", "ReAct._forced_submit ReAct._aforced_submit", NO_LIMIT)

# An `RLM` at its limit has a second predictor guess the answer, and returns that as it would any other.
EXTRACT_FALLBACK = target("dspy.predict.rlm", "RLM._extract_fallback RLM._aextract_fallback", NO_LIMIT)

# `Evaluate`, `Parallel`, `Module.batch` and the optimisers all hand their jobs to this, which swallows the exceptions.
RUN_JOBS = target("dspy.utils.parallelizer", "ParallelExecutor.execute", NOT_STOPPED)

# Every exception of every engine passes this function, which turns one that it does not know into its own.
WRAP_ERROR = target("dspy.clients.errors", "wrap_error", "a refusal reaches the app as `LMUnexpectedError`")

# `ReAct` writes a tool's exception into its history with this function.
FORMAT_TOOL_ERROR = target("dspy.predict.react", "format_error_for_lm", REFUSAL_SHOWN)

# DSPy says which module is calling, and whether it is streamed, only in these two of its settings.
_CALLER_MODULES = target("dspy", "settings.caller_modules", NO_SIDE_CALLS)
_SEND_STREAM = target("dspy", "settings.send_stream", "a run whose stream the app has left looks failed")


def calling_module() -> object:
    """Return the innermost DSPy module that is being called, or None."""
    modules = _CALLER_MODULES.read(sys.modules["dspy"].settings)
    return modules[-1] if modules else None


def is_streamed() -> bool:
    """Return whether the caller is in a program that `streamify` runs."""
    return _SEND_STREAM.read(sys.modules["dspy"].settings) is not None


def is_in_sandbox() -> bool:
    """Return whether this process is a sandbox, in which DSPy passes model calls and tools on to its host.

    Only the class of the adapter that DSPy installs there shows this.
    """
    adapter = sys.modules["dspy"].settings.adapter
    return type(adapter).__module__ == "dspy.primitives.sandbox_guest"
