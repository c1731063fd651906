"""From sampled tokens to replies: detokenizing, parsing, checking and sending."""
