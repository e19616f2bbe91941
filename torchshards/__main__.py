import sys

from torchshards.cli import main

sys.exit(main())
