"""What users declare, and what is derived from it. Nothing here does I/O or reads a clock."""
