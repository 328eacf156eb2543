"""Planning, the training loop, validation, run directories, sweeps and self-training."""
