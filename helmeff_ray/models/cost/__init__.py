"""A run's cost models: how they are made, stored and summarized."""
