"""Which trial of a target comes next. No I/O."""
