"""Batch jobs: many inputs through one model, in memory that does not grow with their number."""
