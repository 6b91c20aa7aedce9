"""Browser application to inspect, correct and accept or reject results."""
