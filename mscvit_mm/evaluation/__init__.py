"""Metrics computed from logits, calibration, model complexity and the HTML report."""
