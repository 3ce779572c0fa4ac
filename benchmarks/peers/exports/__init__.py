"""Programs that write a checkpoint in the formats of one peer. The installer runs them."""
