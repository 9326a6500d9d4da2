"""The requests that are measured, simulated or priced, their stages, and the one reader of their files."""
