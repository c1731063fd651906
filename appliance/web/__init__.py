"""The HTTP plumbing that the data port and the admin port share."""
