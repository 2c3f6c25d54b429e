"""`bench --attention`, `--depth` and `--ab`: speed over a deep cache."""
