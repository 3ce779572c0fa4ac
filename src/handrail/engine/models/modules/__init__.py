"""Any model of transformers, run through its own modules with the linear layers and attention exchanged."""
