"""Repositories of the Hugging Face Hub: their download, and their copies in its cache."""
