"""Picks each nest's skeleton and tiling. Every decision about speed is made here."""
