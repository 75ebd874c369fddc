"""What `kgen explain` shows: the program after each pass, each kernel, and the bytes that it moves."""
