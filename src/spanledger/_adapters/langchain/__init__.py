"""Traces LangChain and LangGraph.

Methods are wrapped, as a callback can neither make a span current nor refuse a call.

| Modules | Job |
|---|---|
| `models`, `cache`, `model_results`, `messages` | Model calls: their requests, what delays them, and their replies |
| `tools` | Tool calls |
| `graphs`, `checkpoints`, `executors`, `chains`, `middleware` | Turns, and how they end |
| `refusals`, `new_messages`, `summaries` | Keeping a conversation's history valid after a refusal |
| `run_config`, `run_context` | Budget keys and the conversation's id |
| `steps` | Which middleware makes a model call |
| `internals`, `lazy` | The libraries' private names, and the patches that are made on first use |
"""

from ..._patching import Patches, Table
from . import chains, executors, graphs, lazy, middleware, models, steps, summaries, tools

TABLE: Table = {
    **models.PATCHES,
    **tools.PATCHES,
    **graphs.PATCHES,
    **middleware.PATCHES,
    **steps.PATCHES,
    **chains.PATCHES,
    **executors.PATCHES,
    **summaries.PATCHES,
}
PATCHES = (Patches(TABLE), lazy.lazy_patches)
