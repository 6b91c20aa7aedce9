"""Transforms that are declared in a config, stored in a model file, and applied by every front end."""
