"""A generative checkpoint that the engine cannot run, served by transformers one request at a time."""

from handrail.worker.runtimes.generate.fallback.runtime import load_fallback

__all__ = ["load_fallback"]
