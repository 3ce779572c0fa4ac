"""The front process's listener, and what applies to every route."""
