"""Generation over named weights, token ids and pixels. It knows no file, text, thread or protocol."""
