import sys

from bitproof.cli import main

sys.exit(main())
