"""Which tokens each step computes. No torch, clock or socket."""
