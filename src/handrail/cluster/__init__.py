"""The same server on Ray Serve. Nothing outside this package imports Ray."""
