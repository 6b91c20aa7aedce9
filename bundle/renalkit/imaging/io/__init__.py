"""Readers and writers of every image format."""
