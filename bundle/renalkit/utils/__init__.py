"""Errors, atomic writes, concurrency and other utilities that do not depend on images."""
