"""Runs one guard: takes events in, schedules the work and applies the verdicts."""
