"""A runner: pytest, with garbage collection off for faster imports. The plugin turns it on."""

import gc
import sys

if __name__ == "__main__":
    gc.disable()
    from bitproof.harness import forks, settings

    given = next(word for word in sys.argv if word.startswith(settings.OPTION))
    # The fork server makes its imports on another core, while this process makes its own.
    forks.preload_for(settings.read_settings(given.partition("=")[2]).options)

    import pytest

    sys.exit(pytest.main())
