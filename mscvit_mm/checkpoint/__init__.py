"""Checkpoint files: schema, reading and writing, validation, and migration of earlier formats."""
