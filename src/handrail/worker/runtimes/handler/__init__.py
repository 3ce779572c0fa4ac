"""Runs a Hugging Face `handler.py` as it is."""
