from tests.support.virtual import fleet, sandbox, virtual_sandbox  # noqa: F401
