"""Modules that run inside a server's process. Its Python may lack this package, so they import nothing from it."""
