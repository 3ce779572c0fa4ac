"""Triton models: their configs, batchers and ensembles. Nothing here runs a model's code."""
