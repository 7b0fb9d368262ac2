"""The top-level operations: training, evaluation and prediction."""
