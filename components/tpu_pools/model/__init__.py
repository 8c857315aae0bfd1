"""What a round reads, stores and decides, as frozen data."""
