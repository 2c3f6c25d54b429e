"""`bench --url`: servers as their clients see them."""
