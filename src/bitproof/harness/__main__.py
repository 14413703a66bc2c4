"""pytest, with no garbage collection until it has its cases. That saves a quarter of the imports."""

import gc
import sys

if __name__ == "__main__":
    gc.disable()
    import pytest

    sys.exit(pytest.console_main())
