"""Keys, grants, and the check of each connection against them."""
