"""Things that run a plan."""
