"""Our optimizers under a framework's own names and signatures. Each module imports its framework."""
