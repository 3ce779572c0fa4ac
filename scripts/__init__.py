"""Tools for working on Handrail. They are not installed."""
