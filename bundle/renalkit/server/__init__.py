"""The review server and the MONAI Label server."""
