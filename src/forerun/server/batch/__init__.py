"""A file of requests to a file of results, through the server's endpoints and with no HTTP."""
