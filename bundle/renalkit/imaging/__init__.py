"""Images with their geometry and frame times; readers and writers."""
