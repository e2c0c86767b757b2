"""The conformance suite, which both the tests and `unifiedopt conform` run.

variants and catalogue derive the cases from the rules; trial runs one against the NumPy reference; worker and
processes do so for each backend in a process of its own; verdict judges the records; tables and reports show them.
"""
