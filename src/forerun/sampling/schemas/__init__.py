"""JSON Schemas: reading them, easing them, and writing grammars for their values."""
