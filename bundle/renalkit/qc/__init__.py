"""Quality control: checks of a scan and its masks that return flags."""
