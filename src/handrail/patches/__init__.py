"""What changes a user's process: `--accelerate`, `--overlap`, `--compat` and `--alias`."""
