"""Optimizers, parameter groups, mixed precision and learning-rate schedules."""
