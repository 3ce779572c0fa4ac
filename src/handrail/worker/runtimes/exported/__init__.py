"""Triton's `onnxruntime` and `pytorch` backends: models exported to a file, with no Python of their own."""
