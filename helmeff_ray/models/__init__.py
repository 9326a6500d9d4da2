"""From trials to answers: the fits, the cost models, estimates and prices."""
