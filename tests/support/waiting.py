import time


def eventually(check, timeout=60):
    """Return `check()` once it is truthy. The deadline only ends a failure, so it is long."""
    deadline = time.monotonic() + timeout
    while not (result := check()):
        assert time.monotonic() < deadline, f"still {result!r} after {timeout} s"
        time.sleep(0.05)
    return result
