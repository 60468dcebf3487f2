"""Lets cleanup code run on SIGTERM and SIGHUP, whose default action skips it."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Terminated(KeyboardInterrupt):
    """A KeyboardInterrupt, since libraries that catch every other exception let that pass."""


@contextmanager
def unwind_on_termination() -> Iterator[None]:
    """Raise `Terminated` in the block, and then end the process by the same signal.

    Signals that the program ignores (as under nohup) or handles itself are left alone.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    handled = [s for s in _SIGNALS if is_main_thread and signal.getsignal(s) is signal.SIG_DFL]
    received: list[int] = []

    def raise_terminated(signal_number: int, _frame: object) -> None:
        if not received:  # a closing terminal sends SIGHUP twice, which must not abort cleanup
            received.append(signal_number)
            raise Terminated

    try:
        for signal_number in handled:
            signal.signal(signal_number, raise_terminated)
        yield
    finally:
        for signal_number in handled:
            signal.signal(signal_number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])
