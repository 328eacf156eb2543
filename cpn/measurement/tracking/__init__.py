"""Tracking of objects across the frames of a time-lapse, with their divisions."""
