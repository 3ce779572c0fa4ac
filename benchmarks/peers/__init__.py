"""Handrail beside other servers and engines, on the same work."""
