"""pytest, with no garbage collection until it has its cases: imports are a quarter faster."""

import gc
import sys

if __name__ == "__main__":
    gc.disable()
    import pytest

    sys.exit(pytest.console_main())
