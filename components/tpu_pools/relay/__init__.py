"""Decisions about ProvisioningRequests: each is relayed as an ask, and its answer relayed back."""
