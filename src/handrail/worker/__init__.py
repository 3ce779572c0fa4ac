"""The child process that loads one runtime and serves it. Standard library only."""
