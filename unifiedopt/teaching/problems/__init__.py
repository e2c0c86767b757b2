"""What the optimizers of a comparison minimise."""
