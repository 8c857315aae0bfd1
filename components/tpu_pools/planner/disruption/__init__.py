"""One module for each reason to give a pool back, `propose`, which lists them, and the `guard`."""
