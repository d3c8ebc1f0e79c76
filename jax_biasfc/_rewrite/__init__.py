"""`accelerate` and `explain`: finds the products in a traced function, and rewrites them."""
