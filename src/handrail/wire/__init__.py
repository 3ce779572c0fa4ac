"""The frames between the front and a worker, and their codec. Standard library only."""
