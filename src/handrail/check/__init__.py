"""What a TARGET will do on this machine, read from its files. The user's code is parsed and never run."""
