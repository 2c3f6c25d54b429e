"""What the playground asks of the server, besides OpenAI's routes."""
