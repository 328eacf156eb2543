"""Networks, losses and model files. No other package imports celldetection."""
