"""History and usage, as pure functions of the ledger and of what is seen now."""
