"""A cascade of two U-Nets: a localiser finds the kidneys in a whole scan, and a segmenter labels each in its box."""
