"""Stage 1: read memory statistics. A signal that cannot be measured is absent, never zero."""
