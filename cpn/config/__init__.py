"""Settings: schedule keys, schedules, validation and model metadata."""
