"""Prints expressions and renders templates."""
