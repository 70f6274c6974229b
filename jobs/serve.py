#!/usr/bin/env python3
"""`gevlm serve` as a Ray job: ray job submit --working-dir . -- python jobs/serve.py MODEL"""

import sys

from gevlm.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
