"""Readers and writers of labels, contours and classes, with one module per file format."""
