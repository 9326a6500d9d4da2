"""Servers under load: what a stage shows, the simulator, its calibration, and capacity."""
