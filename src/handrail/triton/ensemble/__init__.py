"""Models that join other models by their tensors."""
