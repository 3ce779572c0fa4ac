"""Hugging Face's protocols: Inference Endpoints for handlers and checkpoints, and TGI for checkpoints."""
