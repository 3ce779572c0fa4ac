"""Reads and bounds what clients send, alike for every protocol and runtime. Standard library only."""
