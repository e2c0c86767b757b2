"""The fused engine for CPU memory: a Numba loop generated from the traced update."""
