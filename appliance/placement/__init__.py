"""Which models are awake on which devices, and with how much memory. It knows no process."""
