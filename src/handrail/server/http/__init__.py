"""HTTP/1.1, on httptools.

It stands where uvicorn usually would, which sets no limit on a slow or endless head, wakes ten times a second
when idle, and tells of a client's leaving only to a second task that waits for it.
"""
