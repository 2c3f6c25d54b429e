"""Pages of keys and values, and the tree that shares them."""
