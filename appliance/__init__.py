"""Appliance: an LLM inference server with OpenAI's, Anthropic's and SGLang's APIs."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.2.0"
__all__ = ["Reply", "Runtime", "ServerError", "__version__"]

if TYPE_CHECKING:
    from appliance.runtime import Reply, Runtime, ServerError
else:

    def __getattr__(name: str) -> object:
        """Imports `Runtime` on first use, so that no other process pays for it."""
        if name not in __all__:
            raise AttributeError(f"module 'appliance' has no attribute {name!r}")
        return getattr(import_module("appliance.runtime"), name)
