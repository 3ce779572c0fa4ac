"""Finds out what a TARGET is, and keeps a worker running for it. Never imports torch or the user's code."""
