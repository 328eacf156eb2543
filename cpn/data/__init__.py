"""Training data: datasets, sampling, augmentation, targets, simulation and conversion."""
