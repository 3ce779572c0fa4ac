"""The engine on a GPU, beside transformers. Only the workers import torch."""
