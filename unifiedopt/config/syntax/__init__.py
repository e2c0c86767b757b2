"""From a file's text to a tree that knows its lines. Nothing here knows of optimizers."""
