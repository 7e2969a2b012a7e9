"""This card's facts and paths, and the rules that pick a kernel by shape and precision."""
