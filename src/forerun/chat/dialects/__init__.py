"""The ways in which models spell a tool call: how each is read, and its grammar."""
