"""What the routes that embed, rank, classify and transcribe have in common."""
