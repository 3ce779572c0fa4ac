"""OpenAI's protocol, for checkpoints: chat, completions, models and adapters."""
