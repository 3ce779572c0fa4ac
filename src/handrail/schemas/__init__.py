"""Triton's protobuf messages."""
