"""From sampled tokens to replies."""
