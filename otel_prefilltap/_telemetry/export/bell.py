"""Wake a thread of ours. Unlike `threading.Event`, ringing takes no lock that a halted thread could hold."""

import _thread
from contextlib import suppress


class Bell:
    def __init__(self) -> None:
        self._silent = _thread.allocate_lock()
        self._silent.acquire()

    def ring(self) -> None:
        with suppress(RuntimeError):  # it has been rung already
            self._silent.release()

    def wait(self, seconds: float) -> None:
        self._silent.acquire(True, max(0.0, seconds))
