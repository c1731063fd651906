"""The scheduler, which decides what each step computes. It knows no torch, clock or socket."""
