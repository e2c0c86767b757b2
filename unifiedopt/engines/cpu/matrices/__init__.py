"""Programs that one loop cannot run: those with products, QR, transposes, or sums along any axis.

`lowering` makes a list of calls of small kernels from such a program, `loops` and `products` write those kernels,
and `job` has one more kernel go through the list, so that no Python runs between them.
"""
