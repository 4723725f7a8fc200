"""Honest measurement: copies, splits, the error with its interval, and calibration."""
