"""CUDA graphs, for steps that would otherwise wait for Python, and the decoding loop with its KV cache."""
