"""Embedders and rerankers on onnxruntime, computed as sentence-transformers computes them."""
