"""Drafters offer candidates for the token after a node, and learn from what was committed."""
