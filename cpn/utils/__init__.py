"""Errors, file utilities, logging and progress."""
