"""`selftest()`: are the kernels right on this GPU, and are they faster than PyTorch's?

probes   the table of what is run
stock    the same work in plain PyTorch
trial    runs, judges and times one probe
child    the process in which that happens
running  `selftest` itself
result   what it returns
"""
