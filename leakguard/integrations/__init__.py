"""Thin layers that feed the guard from a framework or a loop. No other package knows a framework."""
