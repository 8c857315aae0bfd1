"""The one error that the sandbox raises to its users."""


class SandboxError(Exception):
    """The sandbox could not do what was asked. The message says why, and what to try."""
