"""What a TARGET is, its download and its environment. Never imports torch or the user's code."""
