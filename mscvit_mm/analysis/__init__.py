"""Analysis of trained models: Grad-CAM and the comparison of runs."""
