"""KV transfer from a prefill worker to a decode worker, for prefill/decode disaggregation."""
