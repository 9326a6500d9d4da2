"""The results that other benchmarking tools write."""
