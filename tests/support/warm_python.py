"""A Python for Pulumi that has its imports done already.

Each Pulumi command starts a program and a provider, and both spend most of their CPU on imports.
`warm_python` gives a `PULUMI_PYTHON_CMD` that has them forked from one server instead, with the
caller's arguments, environment, directory and standard streams. The demo, the walkthrough and the
tests that kill the engine start real Pythons.

This file is also the server and its client, so it imports little.
"""

import gc
import marshal
import os
import socket
import sys
from contextlib import contextmanager, suppress

_COMMAND = """#!/bin/sh
case "$*" in
"-m pip list "*) echo [] ;; # Pulumi looks for plugins to download, which the sandbox forbids.
"-u -m pulumi."* | *pulumi-language-python-exec\\ *) exec {python} -IS {file} {address} "$@" ;;
*) exec {python} "$@" ;;
esac
"""


@contextmanager
def warm_python():
    """Yields the command's path."""
    import shlex
    import subprocess
    import tempfile
    from pathlib import Path

    with tempfile.TemporaryDirectory() as directory, socket.socket(socket.AF_UNIX) as listener:
        command, address = Path(directory, "python"), f"{directory}/socket"
        words = {"python": sys.executable, "file": __file__, "address": address}
        command.write_text(_COMMAND.format(**{key: shlex.quote(it) for key, it in words.items()}))
        command.chmod(0o755)
        listener.bind(address)
        listener.listen()
        server = [sys.executable, "-Pu", __file__, str(listener.fileno())]
        with subprocess.Popen(server, stdin=subprocess.PIPE, pass_fds=[listener.fileno()]):
            listener.close()
            yield str(command)


def _call(address, *arguments):
    """Have the server run these arguments, and return the exit status."""
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"\0"], [0, 1, 2])
        server.sendall(marshal.dumps((arguments, dict(os.environ), os.getcwd())))  # noqa: PTH109
        return (server.recv(1) or b"\1")[0]


def _serve(listener):
    """Fork for each caller, until the standard input closes."""
    import select
    import signal

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        _import_the_product()
        with listener.accept()[0] as caller:
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                listener.close()
                _stand_in_for(caller)


def _import_the_product():
    import pulumi.dynamic  # noqa: F401

    import tpu_pools.resources.operations  # noqa: F401
    from tpu_pools import TpuFleet  # noqa: F401

    gc.freeze()


def _stand_in_for(caller):
    """Run as the caller would have, and end when it is killed. Never returns."""
    import threading
    import traceback

    status = 1
    try:
        for stream, theirs in enumerate(socket.recv_fds(caller, 1, 3)[1]):
            os.dup2(theirs, stream)
            os.close(theirs)
        arguments, environment, directory = marshal.load(caller.makefile("rb"))
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(directory)
        threading.Thread(target=lambda: caller.recv(1) or os._exit(1)).start()
        _run([it for it in arguments if it != "-u"])
        status = 0
    except SystemExit as ending:
        status = ending.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(Exception):
            caller.send(bytes([status]))
        os._exit(0)


def _run(arguments):
    import runpy

    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.path.insert(0, os.getcwd())  # noqa: PTH109
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    if len(sys.argv) > 2:
        sys.exit(_call(*sys.argv[1:]))
    _serve(socket.socket(fileno=int(sys.argv[1])))
