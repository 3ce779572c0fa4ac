"""Fetches a client's images and videos, and turns them into pixels in child processes that can be killed.

The worker imports `fetching`, `decoders` and `records`. Only the child imports `images` and `videos`, and
with them Pillow and FFmpeg.
"""
