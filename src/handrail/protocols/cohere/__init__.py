"""Cohere's protocol for reranking, which Jina and vLLM follow."""
