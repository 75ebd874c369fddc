"""Finds the axes that a Program's indices imply, so that the passes and the partition see those."""
