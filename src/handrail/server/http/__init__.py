"""HTTP/1.1 for an ASGI application, on httptools.

It stands where uvicorn usually would, which sets no limit on a slow or endless head, wakes ten times a second
when idle, and alone costs a small request about as much as the rest of the front does.
"""
