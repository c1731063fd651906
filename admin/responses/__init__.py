"""Stored responses, which admin keeps for the fronts without reading them."""
