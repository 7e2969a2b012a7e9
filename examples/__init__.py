"""Scripts to run from a checkout, and the modules that they share."""
