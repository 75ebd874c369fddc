"""The graph to loop nests: fusion, index algebra and integer ranges."""
