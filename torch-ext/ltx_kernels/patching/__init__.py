"""Installs and removes patches, guards them, and reports. It knows no model: it is given the families."""
