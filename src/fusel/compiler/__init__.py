"""One compilation and one program for every backend, and export."""
