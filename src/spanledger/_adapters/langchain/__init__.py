"""LangChain and LangGraph. Methods are wrapped, as a callback can neither make a span current nor refuse a call."""

from ..._patching import Patches
from . import chains, executors, graphs, lazy, middleware, models, new_messages, summaries, tools

TABLE = models.PATCHES | tools.PATCHES | graphs.PATCHES | middleware.PATCHES | chains.PATCHES | executors.PATCHES
TABLE |= new_messages.PATCHES | summaries.PATCHES
PATCHES = (Patches(TABLE), lazy.lazy_patches)
