"""The classes that `measure.settings` offers, by kind. `--help` loads them, so they import nothing heavy."""
