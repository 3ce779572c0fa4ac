"""Embeddings over HTTP, against sentence-transformers, ONNX Runtime and OpenVINO in process."""
