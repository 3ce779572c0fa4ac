"""OpenAI's chat protocol, for the engine."""
