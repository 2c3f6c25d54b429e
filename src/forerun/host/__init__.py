"""The models on this machine, and those that are loaded, under one memory budget."""
