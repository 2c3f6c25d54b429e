"""Decoding with each drafter and each peer, on the same prompts."""
