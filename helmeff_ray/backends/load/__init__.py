"""Sustained load: the client that keeps a schedule, its prompts, and its quick reading of replies."""
