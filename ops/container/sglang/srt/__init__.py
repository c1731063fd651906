"""Only the way to SGLang's name for its gRPC server."""
