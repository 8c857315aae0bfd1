"""Plans and reasons in words. No other layer words a decision."""
