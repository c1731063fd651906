"""Stored responses, which admin keeps for the frontends."""
