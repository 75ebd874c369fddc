"""What users call: ops, and their place in PyTorch."""
