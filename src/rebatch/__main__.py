import sys

from rebatch.cli import main

sys.exit(main())
