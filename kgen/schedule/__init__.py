"""Composes tile operations into kernels for a nest on a Target. Every decision about threads is here."""
