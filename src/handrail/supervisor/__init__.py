"""Keeps workers running for a model, and queues its requests. Never imports torch or the user's code."""
