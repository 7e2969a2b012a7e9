"""The families of diffusers."""
