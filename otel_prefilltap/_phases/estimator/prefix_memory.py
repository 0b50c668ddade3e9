"""What a prompt's bytes say of its size: how dense its text is, and how much of it the server has cached.

The cached part is guessed from checksums of the prompts sent before it. Their text is not kept.
"""

from __future__ import annotations

import sys
from array import array
from collections.abc import Iterator, Sequence
from struct import calcsize
from zlib import crc32

from .constants import BLOCK_BYTES, BLOCKS_AT_A_FORK, NOISE, PREFIX_SLOTS


def _block_width(start: int) -> int:
    """Blocks widen with the text before them, as long as missing one stays within the noise."""
    return max(BLOCK_BYTES, int(start * (NOISE - 1)))


def _block_ends() -> Iterator[int]:
    end = 0
    while end < sys.maxsize:
        yield (end := end + _block_width(end))


_BLOCK_ENDS = list(_block_ends())


def dense_shares(prompt: Sequence[memoryview]) -> tuple[float, float]:
    """The shares of a prompt's bytes that are digits and that are not ASCII, from an even sample."""
    text, word = max(prompt, key=len, default=memoryview(b"")), calcsize("Q")
    if len(text) < word:
        return 0.0, 0.0
    words = text[: len(text) - len(text) % word].cast("Q")  # far quicker to pick than single bytes
    sample = words[:: len(text) // BLOCK_BYTES + 1].tobytes()
    not_digits, in_ascii = sample.translate(None, b"0123456789"), sample.decode("ascii", "ignore")
    return 1 - len(not_digits) / len(sample), 1 - len(in_ascii) / len(sample)


class PrefixMemory:
    """A fixed table in which new checksums overwrite old. It needs no lock: a race spoils one guess."""

    def __init__(self) -> None:
        self._checksums = array("I", [0]) * PREFIX_SLOTS
        # Beside a block's checksum: where the last prompt to stop just after that block stopped.
        self._stops = array("I", [0]) * PREFIX_SLOTS

    def remember(self, seed: int, prompt: Sequence[memoryview]) -> int:
        """Note a prompt, and return how many of its leading bytes were seen before under this seed."""
        checksums, stops = self._checksums, self._stops
        checksum = seed
        reused = offset = 0
        for part in prompt:
            # Without its closing bracket, one turn of a conversation is a prefix of the next.
            stop = len(part) - 1
            matched, matched_checksum = 0, checksum
            hashed = 0
            for end in _BLOCK_ENDS:
                if end > stop:
                    break
                hashed = end
                checksum = crc32(part[end - BLOCK_BYTES : end], checksum)
                if checksums[slot := checksum % PREFIX_SLOTS] == checksum:
                    matched, matched_checksum = end, checksum
                checksums[slot] = checksum

            matched_block_end = matched
            earlier_stop = stops[matched_checksum % PREFIX_SLOTS]
            if matched < earlier_stop <= stop:
                tail = _tail_checksum(part, matched, earlier_stop, matched_checksum)
                if checksums[tail % PREFIX_SLOTS] == tail:
                    matched = earlier_stop
            if 0 < matched == matched_block_end:
                matched = self._find_fork(part, matched, matched_checksum)
            if matched:
                reused = offset + matched

            if stop > hashed:
                stops[checksum % PREFIX_SLOTS] = stop
                checksum = _tail_checksum(part, hashed, stop, checksum)
                checksums[checksum % PREFIX_SLOTS] = checksum
            offset += len(part)
        return reused

    def _find_fork(self, part: memoryview, start: int, checksum: int) -> int:
        """Look closer at the block in which prompts part ways, as after a shared system prompt."""
        checksums, matched = self._checksums, start
        block = _block_width(start)
        width = block // BLOCKS_AT_A_FORK
        for end in range(start + width, min(start + block, len(part)), width):
            checksum = _tail_checksum(part, end - width, end, checksum)
            if checksums[checksum % PREFIX_SLOTS] == checksum:
                matched = end
            checksums[checksum % PREFIX_SLOTS] = checksum
        return matched


def _tail_checksum(part: memoryview, start: int, end: int, checksum: int) -> int:
    return crc32(part[max(start, end - BLOCK_BYTES) : end], checksum)
