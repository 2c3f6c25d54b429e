"""What a configuration costs in quality, beside a baseline."""
