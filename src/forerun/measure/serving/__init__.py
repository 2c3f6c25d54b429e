"""Servers as their clients see them."""
