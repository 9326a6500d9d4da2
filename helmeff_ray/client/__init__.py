"""Providers over HTTP: one module per dialect, under one client."""
