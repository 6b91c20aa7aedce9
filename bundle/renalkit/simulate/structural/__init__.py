"""Randomized simulation of CT and MRI of any contrast from real anatomy, with healthy or diseased kidneys."""
