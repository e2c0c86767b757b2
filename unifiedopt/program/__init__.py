"""The arithmetic of a step: its stages, and the program that tracing makes of them."""
