"""Image readers and writers for each file format, and the `Stack` and `Image` classes."""
