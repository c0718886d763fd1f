"""Agent frameworks. Each module wraps one's entry points, and reads how its runs end. None imports its framework."""

from ..._patching import Patches
from . import (
    anthropic_runner,
    autogen,
    crewai,
    google_adk,
    llama_index,
    openai_agents,
    pydantic_ai,
    runs,
    smolagents,
    strands,
)

FRAMEWORKS = (
    anthropic_runner,
    autogen,
    crewai,
    google_adk,
    llama_index,
    openai_agents,
    pydantic_ai,
    smolagents,
    strands,
)
PATCHES = (*(Patches(framework.PATCHES) for framework in FRAMEWORKS), runs.lazy_patches)
