"""The HTTP server: several protocols over one request type."""
