"""Passes from a Program to a Program, one to a file, and then its partition into kernels."""
