"""Loads, replaces and lists the served models, of every kind."""
