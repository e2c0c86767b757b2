"""What generated kernels share on any device: passes over memory, expressions, and tables of addresses."""
