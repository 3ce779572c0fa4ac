"""Loads a running server over any of our protocols, and measures it from the client's side."""
