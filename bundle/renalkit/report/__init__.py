"""The schema of report.json, and the rendering of report.html and its images."""
