"""What `doctor` checks on one node, before hours are spent on it."""
