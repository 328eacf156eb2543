"""Images, annotations, file pairing, the output manifest and migrations."""
