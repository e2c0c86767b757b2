"""The TensorFlow Model Garden's configs."""
