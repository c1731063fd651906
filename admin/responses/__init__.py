"""Stored responses and chat completions, which admin keeps for the frontends."""
