"""What processes and layers say to each other. No torch."""
