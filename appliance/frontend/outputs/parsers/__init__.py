"""From a reply's text to its thought, its answer and its tool calls."""
