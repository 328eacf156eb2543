"""`Result` and its containers, features, regions, stitching, tracking, tables and writers."""
