"""TOML and expressions to a typed graph over named axes."""
