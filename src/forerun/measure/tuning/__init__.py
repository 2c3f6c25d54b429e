"""The tuner: a sweep of layouts on the attention op alone, then the best few end to end."""
