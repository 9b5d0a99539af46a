"""Reads the user's source for hints about a holder."""
