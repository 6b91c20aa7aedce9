"""The renalkit command."""
