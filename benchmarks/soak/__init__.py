"""A server under mixed load, disconnects and killed workers: is all answered, and nothing leaked?"""
