#!/usr/bin/env python3
"""`gevlm features` as a Ray job: ray job submit --working-dir . -- python jobs/features.py --store S"""

import sys

from gevlm.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["features", *sys.argv[1:]]))
