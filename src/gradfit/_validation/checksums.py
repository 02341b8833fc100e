"""Detect changes to arrays that are too large to copy."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import xxhash

BLOCK_VALUES = 2**20


def compute_checksum(array: np.ndarray) -> int:
    """Hash an array's values, at about the speed of reading them and in bounded memory."""
    array = array.T if array.flags.f_contiguous else array
    block_rows = max(1, BLOCK_VALUES // array[0].size)

    def hash_block(start: int) -> bytes:
        return xxhash.xxh3_64_digest(np.ascontiguousarray(array[start : start + block_rows]).data)

    with ThreadPoolExecutor(os.process_cpu_count()) as pool:  # hashing releases the GIL
        digests = pool.map(hash_block, range(0, len(array), block_rows))
        return xxhash.xxh3_64_intdigest(b"".join(digests))
