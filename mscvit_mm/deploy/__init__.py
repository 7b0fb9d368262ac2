"""Deployment: model loading, layer fusion, ONNX export and checkpoint conversion."""
