"""KV transfer between a prefill worker and a decode worker."""
