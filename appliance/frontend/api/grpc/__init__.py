"""The gRPC port: the scheduler service that the smg gateway speaks."""
