"""From the stages that a server was seen in, to a simulator of it."""
