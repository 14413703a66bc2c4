"""The first import of the fork server, and of no other process. It makes the later ones faster."""

import gc
import os


def _in_each_fork() -> None:
    gc.freeze()  # otherwise the first collection would copy every page of the server's memory
    gc.enable()


gc.disable()
os.register_at_fork(after_in_child=_in_each_fork)
