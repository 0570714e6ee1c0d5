"""A predictor as an ONNX model."""
