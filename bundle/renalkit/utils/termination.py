"""Run cleanup code when the process receives a termination signal."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

# Windows has no SIGHUP.
TERMINATION_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextmanager
def unwind_on_termination() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into SystemExit within the block, so that its `finally` clauses run.

    The exit status is 128 plus the signal number, as a shell reports it. A handler that the application installed is
    left in place. Python installs handlers only from the main thread, so on any other thread this does nothing.
    """
    signals = TERMINATION_SIGNALS if threading.current_thread() is threading.main_thread() else []
    signals = [signal_number for signal_number in signals if signal.getsignal(signal_number) == signal.SIG_DFL]

    def raise_system_exit(signal_number: int, _frame: FrameType | None) -> None:
        # A repeated signal must not interrupt the cleanup.
        for handled_signal in signals:
            signal.signal(handled_signal, signal.SIG_IGN)
        raise SystemExit(128 + signal_number)

    for signal_number in signals:
        signal.signal(signal_number, raise_system_exit)
    try:
        yield
    finally:
        for signal_number in signals:
            signal.signal(signal_number, signal.SIG_DFL)
