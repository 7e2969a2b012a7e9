"""Each op's math in PyTorch, with the op's own arguments: its CPU kernel and the source of its gradients."""
