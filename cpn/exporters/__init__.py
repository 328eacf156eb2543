"""Export of models to ONNX and bioimage.io."""
