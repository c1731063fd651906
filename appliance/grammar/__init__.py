"""Constrained decoding: compiles grammars, and masks the tokens that they do not allow."""
