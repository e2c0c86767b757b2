"""Working with the frameworks' own optimizers and trainers: what bridges share, native kernels, and take-over."""
