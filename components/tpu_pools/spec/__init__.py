"""What users declare, and what follows from it alone. Nothing here does I/O or reads a clock."""
