"""The families of transformers."""
