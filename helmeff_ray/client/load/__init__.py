"""Sustained load: the client that keeps a schedule, with its prompts and its rows."""
