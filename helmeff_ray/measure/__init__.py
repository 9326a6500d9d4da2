"""Runs a sweep's targets. An executor decides where their workers live, so nothing here needs Ray."""
