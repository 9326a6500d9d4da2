"""The Python API: one module per verb, whose function returns its table with its warnings."""
