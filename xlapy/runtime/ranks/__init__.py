"""Several processes that run one program: how they meet, and the lanes between them."""
