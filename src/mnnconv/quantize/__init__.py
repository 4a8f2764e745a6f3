"""Smaller and faster models: int8 from calibration data, and weight-only compression."""
