import sys

from dpojob_cli.main import main

sys.exit(main())
