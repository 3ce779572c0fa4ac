"""Serves a checkpoint that has no handler and does not generate, by the pipeline of its task."""
