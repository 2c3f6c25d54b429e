"""Guessing tokens, and checking the guesses."""
