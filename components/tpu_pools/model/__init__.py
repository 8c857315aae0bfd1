"""What is seen, stored and decided, as frozen data."""
