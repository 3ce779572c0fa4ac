"""Turns a client's images and videos into pixels, in child processes that can be killed.

The worker imports `decoders` and `records`. Only the child imports `images` and `videos`, and with them
Pillow and FFmpeg.
"""
