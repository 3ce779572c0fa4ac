"""Each setting is declared once. Flags, the TOML file and the keywords of `load` are three readers of it."""
