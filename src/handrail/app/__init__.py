"""Settings, and the wiring of targets, workers and routes into a running service."""
