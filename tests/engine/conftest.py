from tests.support.acting import quick_operations  # noqa: F401
