"""Keras 3, on whichever of TensorFlow, JAX and torch it runs."""
