"""Single-case pipeline: loading, segmentation, measurement and reporting."""
