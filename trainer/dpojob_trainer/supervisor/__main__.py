import sys

from dpojob_trainer.supervisor.main import main

sys.exit(main())
