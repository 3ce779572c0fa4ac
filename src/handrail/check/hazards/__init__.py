"""What makes code unsafe under `--overlap`. Unlike the other rules, these object when they are unsure."""
