"""Handrail, an inference server. Every module here is private; docs/api.md lists what is public."""

__version__ = "0.1.0"
