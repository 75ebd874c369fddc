"""What kernels are made of: walks, packs, teams, staged operands, multiplying and epilogues."""
