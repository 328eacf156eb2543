"""Conversion of annotated datasets and unlabelled images to H5 files, for `cpn prepare`."""
