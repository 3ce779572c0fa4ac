"""Hugging Face Inference Endpoints: `POST /` for handlers and for the engine."""
