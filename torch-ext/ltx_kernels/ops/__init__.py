"""The public functions check their arguments, then call a registered op."""
