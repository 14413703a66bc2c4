"""Keeps the runtime usable in a forked child, such as a DataLoader worker.

A child has only the thread that forked. It would wait for ever for a lock that another thread held
at that moment: ours, LLVM's, or the one that Python holds on a module while it imports it.
"""

import os
import threading

# A fork runs the latest handler first. filelock's keeps other threads from taking a file lock, as
# a thread that compiles does. So it must be registered before ours, and run after it.
import filelock  # noqa: F401

# A thread holds this while it compiles a kernel or imports on first use. A fork waits for it.
NO_FORK = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=NO_FORK.acquire, after_in_parent=NO_FORK.release, after_in_child=NO_FORK.release
    )
