"""`Predictor`, segmentation of stacks, detectors, tiling, decoding and the batch job."""
