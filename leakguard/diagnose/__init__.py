"""Stage 3: find the holder, the line and the cause of growth."""
