"""Where each request's time went. Models fill the record, and the server reports it."""
