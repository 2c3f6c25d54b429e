"""The cache's tier on disk, so that prefixes outlive the process. docs/disk-cache.md has the format."""
