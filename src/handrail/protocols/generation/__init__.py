"""What OpenAI's and Hugging Face's protocols share when they speak to a checkpoint."""
