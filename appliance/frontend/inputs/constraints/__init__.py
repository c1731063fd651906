"""From a request's schema, pattern or tools to one of xgrammar's structural tags."""
