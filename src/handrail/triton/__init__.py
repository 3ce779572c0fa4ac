"""Triton model repositories and their configs, read without running any model's code."""
