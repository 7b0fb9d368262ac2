"""The built-in public datasets."""
