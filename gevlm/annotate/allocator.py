"""Tuning of the C allocator for processes that render frames."""

import numpy as np

_BLOCK_BYTES = 30 << 20  # glibc ignores blocks of over 32 MiB when it adjusts its thresholds


def raise_heap_trim_threshold() -> None:
    """Make glibc reuse the buffers of one frame for the next, instead of returning them to the kernel.

    By default, each frame causes about 3,000 page faults. As mallopt(3) describes, freeing a memory-mapped block raises
    M_MMAP_THRESHOLD to its size, and M_TRIM_THRESHOLD to twice its size. The block's pages are never written, so the
    call has no cost or effect with other allocators.
    """
    np.empty(_BLOCK_BYTES, np.uint8)
