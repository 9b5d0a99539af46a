"""This package gives memory back where that is provably safe."""
