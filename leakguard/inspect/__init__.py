"""Looks at live objects, and returns plain data."""
