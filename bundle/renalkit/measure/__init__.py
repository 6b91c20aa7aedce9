"""Volumes, Mayo class, tracer kinetics and plausibility checks."""
