"""Cache groups: the kinds of state that layers keep for a request."""
