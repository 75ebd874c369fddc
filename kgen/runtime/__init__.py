"""Arrays in and out, the compile cache, and launches on a GPU or in the emulator."""
