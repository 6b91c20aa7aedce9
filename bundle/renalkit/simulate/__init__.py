"""Simulators of CT, MRI and DCE-MRI with ground truth."""
