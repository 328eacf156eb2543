"""Metrics, and the evaluation of predicted labels against ground truth."""
