"""Streaming parsers that split a reply's text into reasoning, an answer and tool calls."""
