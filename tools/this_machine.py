"""Prints the make options that build only what this machine runs."""

import torch

if __name__ == "__main__":
    if torch.cuda.is_available():
        print("BACKEND=cuda ARCH={}{}".format(*torch.cuda.get_device_capability()))
    else:
        print("BACKEND=cpu")
