"""`--accelerate`: the `generate()` calls of unchanged user code run on the engine."""
