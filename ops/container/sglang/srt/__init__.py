"""A package that exists only for the module path of SGLang's gRPC server."""
