"""Stage 4: give memory back where that is provably safe."""
