"""Image decoding and the cache of decoded images."""
