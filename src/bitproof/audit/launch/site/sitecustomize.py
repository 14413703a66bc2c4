"""`bitproof audit` puts this folder on PYTHONPATH, so that every Python process imports this file.

bitproof-audit.pth does the same for a script that sets PYTHONPATH itself. This file also reaches
an interpreter that has no bitproof, and notes that for the report.
"""

import importlib
import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]
    if folder := os.environ.get("BITPROOF_AUDIT"):
        try:
            from bitproof.audit.launch import startup
        except ImportError:
            if importlib.util.find_spec("torch") and os.path.isdir(folder):
                with open(f"{folder}/{os.getpid()}.unreached", "w") as note:
                    note.write(sys.executable)
        else:
            startup.arm()
    # This file hides any other of its name.
    this = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    else:
        sys.modules[__name__] = this


_start()
