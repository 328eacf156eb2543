"""Intensity normalisation, the validity mask and channel rules, shared by training and prediction."""
