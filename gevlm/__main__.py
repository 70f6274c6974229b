import sys

from gevlm.cli.main import main

sys.exit(main())
