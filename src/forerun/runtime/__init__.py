"""A loaded model on a machine."""
