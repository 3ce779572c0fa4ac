"""A generative checkpoint that the engine cannot run, served by transformers one request at a time."""
