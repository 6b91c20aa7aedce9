"""Entry point of the `renalkit` command. Expensive imports are deferred until a job needs them."""

import gc
import importlib
import os
import sys
from argparse import Namespace
from collections.abc import Sequence

from renalkit.cli.arguments import build_parser
from renalkit.utils.errors import InputError, escape_unencodable_output

SINGLE_CASE_COMMANDS = ("segment", "segment-ct", "segment-dce", "measure")
# Heuristic values for short commands.
GC_ALLOCATION_THRESHOLD = 100_000  # Imports allocate many objects but no garbage, so collections would be wasted.
THREAD_SWITCH_INTERVAL_S = 0.0002  # The scan decoding thread needs the GIL often, and by default waits 5 ms for it.


def run() -> int:
    """Run the command with process-wide tuning, because start-up and exit are a large part of the run time."""
    arguments = build_parser().parse_args()
    from renalkit.threads import keep_freed_memory, use_single_arena

    if arguments.command in (*SINGLE_CASE_COMMANDS, "gfr", "info"):
        gc.set_threshold(GC_ALLOCATION_THRESHOLD)
        sys.setswitchinterval(THREAD_SWITCH_INTERVAL_S)
    if arguments.command in (*SINGLE_CASE_COMMANDS, "cohort"):
        keep_freed_memory()
    use_single_arena()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # The work is multithreaded, and idle BLAS threads busy-wait.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # The search reads every installed package's metadata.
    if "pydicom" not in sys.modules:
        _import_nibabel_without_pydicom()
    exit_status = _run_command(arguments)
    gc.freeze()  # Skip garbage collection of live objects at exit. The operating system reclaims their memory.
    return exit_status


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` and return its exit status: 0 on success, 2 for invalid input, 130 after Ctrl-C."""
    return _run_command(build_parser().parse_args(argv))


def _import_nibabel_without_pydicom() -> None:
    """Save about 0.6 s, which would double the run time of `info` on a NIfTI file.

    nibabel imports pydicom and its decoders for a header extension that renalkit never reads. It has no setting to
    prevent that, and reads `pydicom.Dataset` on import, which defeats `importlib.util.LazyLoader`.
    """
    sys.modules["pydicom"] = None  # type: ignore[assignment]
    importlib.import_module("nibabel")
    del sys.modules["pydicom"]


def _run_command(arguments: Namespace) -> int:
    from renalkit.cli import commands

    keywords = {name: value for name, value in vars(arguments).items() if value is not None}
    escape_unencodable_output()
    try:
        getattr(commands, keywords.pop("command").replace("-", "_"))(**keywords)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0
