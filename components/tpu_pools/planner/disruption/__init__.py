"""One module for each reason to delete a pool, `propose`, which lists them, and the `guard`."""
