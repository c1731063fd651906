"""The HTTP data plane: authenticates, validates, tokenizes and streams."""
