"""Walks the heap without running any of the user's code."""
