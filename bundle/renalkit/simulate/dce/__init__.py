"""DCE-MRI series with known kinetics."""
