"""The child process: its loop, which needs only the standard library, and the runtimes that it loads."""
