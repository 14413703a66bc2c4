"""Starts pytest with garbage collection off, which speeds up imports. The plugin turns it on."""

import gc
import sys

if __name__ == "__main__":
    gc.disable()
    import pytest

    sys.exit(pytest.main())
