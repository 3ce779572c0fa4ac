"""The server's log and a start's progress, for whoever writes to them. Standard library only."""
