"""Decides from evidence alone what to report, and says why. Nothing here sees torch, the collector or a clock."""
