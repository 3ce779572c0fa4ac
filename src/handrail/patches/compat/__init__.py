"""`--compat`: code written for a GPU, or for transformers 4, runs here unchanged.

A worker may be in the user's own environment, so these modules import only the standard library. Each is
handed the library that it patches once the user's code has imported it.
"""
