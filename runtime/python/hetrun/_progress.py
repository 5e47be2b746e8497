"""A call's progress bar in a notebook. On a terminal the engine draws its own."""

import html
import sys
import threading
from typing import Any


class Progress:
    """The engine calls this during one call, from a second after its start."""

    def __init__(self) -> None:
        self.is_on_main_thread = threading.current_thread() is threading.main_thread()
        #: What a signal handler raised during a call of several ranks. The engine raises it.
        self.interrupt: BaseException | None = None
        self._display: Any = None

    def __call__(self, done: float, text: str) -> bool:
        """Shows that the part `done`, from 0 to 1, is done. Returns False outside a notebook."""
        ipython: Any = sys.modules.get("IPython")
        if not hasattr(ipython and ipython.get_ipython(), "kernel"):
            return False
        bar = f'<progress value="{done:.4f}" style="width: 20em"></progress> {html.escape(text)}'
        shown = {"text/html": bar, "text/plain": text}
        if self._display is None:
            self._display = ipython.display.display(shown, raw=True, display_id=True)
        else:
            self._display.update(shown, raw=True)
        return True

    def erase(self) -> None:
        if self._display is not None:
            self._display.update({"text/html": "", "text/plain": ""}, raw=True)
