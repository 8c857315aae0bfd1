"""The test stands in for the engine, which is the one reader of a provider's output."""

import subprocess
import sys

import pytest

PROVIDER = """
import sys, time
from tpu_pools.resources import host

sys.stdin.readline()
host.exit_with_engine()
for line in sys.stdin:
    host.say(line.strip())
time.sleep(60)
"""


@pytest.mark.parametrize("configured", [False, True])
def test_a_provider_ends_with_its_engine_even_one_that_died_while_it_was_loading(configured):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, "-c", PROVIDER], **pipes) as provider:
        try:
            if configured:
                provider.stdin.write("\nworking\n")
                assert provider.stdout.readline() == "working\n"
            provider.stdout.close()
            if not configured:
                provider.stdin.write("\n")
            assert provider.wait(20) == 1
        finally:
            provider.kill()
