"""Speed and accuracy benchmarks against peer tools. Run `python -m benchmarks.NAME` from the repository root."""
