#!/usr/bin/env python3
"""`gevlm train` as a Ray job: ray job submit --working-dir . -- python jobs/train.py --store S --out RUN"""

import sys

from gevlm.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
