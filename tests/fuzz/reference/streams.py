"""cuRAND's Philox 4x32-10 streams, one for each thread."""

import numpy as np

from .values import MEMORY, THREAD, Value

LOW = np.uint64(2**32 - 1)


class Streams:
    def __init__(self, seed, sequences):
        self.seed, self.sequences, self.drawn = seed, sequences.astype(np.uint64), np.zeros(sequences.shape, np.uint64)

    def draw(self, mask):
        """Only the threads in `mask` move on."""
        a, b, c, d = self.drawn // 4, 0 * self.drawn, self.sequences, 0 * self.drawn
        for turn in range(10):
            first, second = a * 0xD2511F53, c * 0xCD9E8D57
            keys = (self.seed + turn * 0x9E3779B9) % 2**32, turn * 0xBB67AE85 % 2**32
            a, b, c, d = second >> 32 ^ b ^ keys[0], second & LOW, first >> 32 ^ d ^ keys[1], first & LOW
        numbers = np.choose((self.drawn % 4).astype(int), (a, b, c, d))
        self.drawn += mask
        return Value(numbers, "uint32", MEMORY | THREAD)
