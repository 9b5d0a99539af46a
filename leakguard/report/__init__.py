"""Where samples and findings go: TensorBoard, the run record and the terminal."""
