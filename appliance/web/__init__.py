"""What the data port and the admin port share."""
