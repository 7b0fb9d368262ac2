"""Hooks for seeding, logging, checkpointing, stopping, visualization and CUDA graphs."""
