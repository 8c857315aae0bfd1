from tests.support.acting import quick_operations  # noqa: F401
from tests.support.tap import tap  # noqa: F401
from tests.support.virtual import fleet, sandbox, virtual_sandbox  # noqa: F401
