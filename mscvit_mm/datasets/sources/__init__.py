"""Discovery of labeled images in directories and label tables."""
