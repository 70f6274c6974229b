#!/usr/bin/env python3
"""`gevlm annotate` as a Ray job. With no arguments it annotates generated rooms: ray job submit jobs/annotate.py"""

import sys

from gevlm.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["annotate", *sys.argv[1:]]))
