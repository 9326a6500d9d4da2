"""The flags of the larger verbs, and those that several share."""
