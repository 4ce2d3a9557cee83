"""Equal layers are simplified, packed and cut into stages once."""
