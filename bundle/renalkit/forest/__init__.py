"""CT segmentation from outlines, with geodesic distances, box features and a random forest."""
