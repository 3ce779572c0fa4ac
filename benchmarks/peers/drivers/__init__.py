"""Programs that each hold one engine, in its own environment, and time it from inside."""
