"""Builds with Nix, uploads to the Hub, and loads the result from there: `python -m tools.publish`."""
