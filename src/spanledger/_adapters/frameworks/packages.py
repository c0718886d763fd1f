"""Makes the targets in a framework's package, and says what a user loses when one of them is gone."""

from typing import NamedTuple

from ..._support import Target

# Each of these completes a warning of the form "<module> has no <name>, so ...".
NO_TURN = "its runs are inferred from their requests, as hand-written loops are"
NO_TOOLS = "its tools' spans are inferred, and budgets cannot refuse them"
NO_LIMIT = "a run that is stopped by a limit may look completed"
REFUSAL_SHOWN = "a model may be shown a refusal's message"
SIDE_CALL_DECIDES = "a call for a score, a memory or a summary may decide a run's outcome"
WORK_DROPPED = "a refusal may drop finished work from the history"


class Package(NamedTuple):
    """A framework's distribution, by its name on PyPI.

    Its targets are patched only where it is installed, since an app may have a module of its own with the same name.
    """

    name: str

    def target(self, module: str, names: str, lost: str = NO_TURN) -> Target:
        """Return a target in this package. `Target` describes the arguments."""
        return Target(module, names, lost, package=self.name)
