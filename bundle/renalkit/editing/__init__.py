"""Mask editing operations shared by the review server and the MONAI Label server."""
