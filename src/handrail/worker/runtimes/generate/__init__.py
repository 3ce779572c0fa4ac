"""A checkpoint served by the engine: requests become prompts, and tokens become text."""
