"""The adapters that ship with unifiedopt, one package for each framework."""
