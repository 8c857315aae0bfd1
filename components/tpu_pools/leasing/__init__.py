"""Who may have which pool. A job needs only this much of the fleet's logic."""
