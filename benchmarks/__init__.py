"""Timings beside the memory floor and the peers. They need a GPU, CuPy and PyTorch."""
