"""A substitute for the Python executable that forks `-m MODULE` commands from a process with MONAI already imported.

Importing torch, MONAI and MLflow takes over ten seconds. A forked command has its own arguments, environment, working
directory, standard streams and exit status, and imports renalkit itself. Its Python subprocesses are forked too.
tests/test_telemetry.py and the wheel tests use the real executable, so they cover a cold start.

This file runs as both the server and the client. multiprocessing's fork server cannot replace it, because the MONAI
Label server and torchrun start their subprocesses from a command line.
"""

import atexit
import functools
import gc
import importlib
import json
import os
import runpy
import select
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

PRELOADED_MODULES = ("monai", "mlflow.store.tracking.sqlalchemy_store", "numba", "onnx", "onnxruntime", "fastapi")
STREAM_DESCRIPTORS = (0, 1, 2)


@functools.cache
def get_forking_executable():
    """Start the server, and return the path of an executable that takes the same arguments as `sys.executable`."""
    if sys.platform != "linux":
        return sys.executable
    directory = tempfile.TemporaryDirectory()
    executable, address = Path(directory.name, "python"), str(Path(directory.name, "socket"))
    client_command = shlex.join([sys.executable, "-I", "-S", __file__, "client", address])
    executable.write_text(f'#!/bin/sh\nexec {client_command} "$@"\n')
    executable.chmod(0o700)
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        command = [sys.executable, __file__, "server", str(listener.fileno()), executable]
        server = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()])
    atexit.register(directory.cleanup)
    atexit.register(server.communicate)
    return str(executable)


def run_client(address, *arguments):
    """Send the command to the server, and exit with its status. A command without `-m` runs in a new interpreter."""
    module_arguments = arguments[1:] if arguments[0] == "-u" else arguments
    if module_arguments[0] != "-m":
        os.execv(sys.executable, [sys.executable, *arguments])
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"\0"], STREAM_DESCRIPTORS)
        connection.sendall(json.dumps([module_arguments[1:], str(Path.cwd()), dict(os.environ)]).encode() + b"\n")
        sys.exit(connection.recv(1)[0])


def run_server(listener_descriptor, executable):
    """Fork a supervisor and a command process for each client, until the standard input closes."""
    gc.disable()
    for name in PRELOADED_MODULES:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    with socket.socket(fileno=int(listener_descriptor)) as listener:
        connection = _accept_in_child_process(listener)
    descriptors = socket.recv_fds(connection, 1, len(STREAM_DESCRIPTORS))[1]
    with connection.makefile("rb") as file:
        sys.argv, working_directory, environment = json.loads(file.readline())
    if process_id := os.fork():
        _supervise_process(process_id, connection)
    connection.close()
    for descriptor, stream_descriptor in zip(descriptors, STREAM_DESCRIPTORS, strict=True):
        os.dup2(descriptor, stream_descriptor)
        os.close(descriptor)
    # The server's stream objects have cached whether the previous files were seekable.
    sys.stdout, sys.stderr = (os.fdopen(descriptor, "w", buffering=1, closefd=False) for descriptor in (1, 2))
    os.chdir(working_directory)
    os.environ.clear()
    os.environ.update(environment)
    sys.executable, sys.path[0] = executable, working_directory
    # Otherwise all forks would share one random state, and two ranks could agree without being synchronised.
    sys.modules["torch"].seed()
    sys.modules["numpy"].random.seed()
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


def _accept_in_child_process(listener):
    """Return each client's connection in a new child process. The parent process never returns."""
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        connection, _ = listener.accept()
        if os.fork() == 0:
            return connection
        connection.close()
    os._exit(0)


def _supervise_process(process_id, connection):
    """Send the process's exit status to the client, and exit. Kill the process if the client exits first."""

    def kill_on_disconnect():
        connection.recv(1)
        os.kill(process_id, signal.SIGKILL)

    threading.Thread(target=kill_on_disconnect).start()
    try:
        # WNOWAIT leaves a zombie, so `process_id` stays valid for the other thread.
        connection.sendall(bytes([os.waitid(os.P_PID, process_id, os.WEXITED | os.WNOWAIT).si_status]))
    finally:
        os._exit(0)


if __name__ == "__main__":
    {"client": run_client, "server": run_server}[sys.argv[1]](*sys.argv[2:])
