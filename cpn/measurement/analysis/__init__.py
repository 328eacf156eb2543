"""Analysis of object tables: derived columns, classes by rule, and summaries by group."""
