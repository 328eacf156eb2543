"""Detectors, which run a network with torch or ONNX Runtime behind one interface."""
