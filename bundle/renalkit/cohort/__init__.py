"""Data lists, cross-validation folds, metrics and batch processing."""
