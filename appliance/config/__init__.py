"""Settings, and the frozen configuration of each component. No torch."""
