"""Servers that a sweep starts: a spec for each, and the process that runs one."""
