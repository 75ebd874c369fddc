"""Differentiation: from a Program to the Program of its gradient."""
