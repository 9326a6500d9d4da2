"""From the trials of one batch size to a surface of runtime over prompt and output length."""
