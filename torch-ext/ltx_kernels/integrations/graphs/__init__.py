"""CUDA graphs, for steps that would otherwise wait for Python.

recording records launches, and replays them
shelf     keeps one graph for the next call
watch     notices that the modules behind a graph have changed
forward   replays a model's blocks
"""
