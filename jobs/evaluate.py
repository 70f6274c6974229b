#!/usr/bin/env python3
"""`gevlm evaluate` as a Ray job: ray job submit --working-dir . -- python jobs/evaluate.py MODEL --store S"""

import sys

from gevlm.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
