"""How models write reasoning and calls: the description, where it comes from, and what follows from it."""
