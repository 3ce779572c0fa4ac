"""Routes, and the translation between each protocol's spelling and core's."""
