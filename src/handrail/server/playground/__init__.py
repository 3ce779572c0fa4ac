"""The page at /ui, on which to try each model. It sends its requests to the public routes."""
