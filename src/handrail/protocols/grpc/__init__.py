"""KServe v2 over gRPC, with Triton's extensions. Importing any module here loads the gRPC library."""
