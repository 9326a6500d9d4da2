"""What to measure: targets with their cells, layouts and prompts, and what each backend declares about itself."""
