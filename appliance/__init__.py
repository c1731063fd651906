"""Appliance: an LLM inference server with OpenAI's and SGLang's APIs."""

__version__ = "0.1.0"
