"""Lightning callbacks, one to a file."""
