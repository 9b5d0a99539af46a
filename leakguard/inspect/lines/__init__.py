"""Traces the user's lines for a few steps."""
