"""Leakage-free splitting of custom datasets."""
