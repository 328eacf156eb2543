"""The batch job, which processes many files into one output directory."""
