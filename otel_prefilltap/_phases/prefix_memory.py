"""How much of a prompt could come from a prefix cache, and where the prompt itself broke its prefix.

There are two kinds of evidence:

- A conversation's own shape. All that comes before the model's last reply was sent at the previous turn,
  whichever process sent it.
- Checksums of what this process has sent. Each part has one for its own text, and one for all up to its end.
  So we can tell text that is new from text that we know, but that now follows another beginning. The messages
  also have checksums without the tools and without the system prompt, which show which of those changed.

No text is kept, and no checksum leaves this module.
"""

from bisect import bisect
from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate, pairwise, repeat, starmap

import msgspec

from .._wire.prompt import HISTORY, SYSTEM, TOOLS, Prompt, split_prompt

MAX_CHECKSUMS = 16_000  # in each of two generations, which take about 2 MB together
BLOCK_BYTES = 256  # a part that is new as a whole is compared in blocks of at least this
_BLOCK_SHARE = 32  # and of at least one in so many of the bytes before them, so that a huge part has few

_BLOCK_ENDS = [0]
while _BLOCK_ENDS[-1] < 2**32:
    _BLOCK_ENDS.append(_BLOCK_ENDS[-1] + max(BLOCK_BYTES, _BLOCK_ENDS[-1] // _BLOCK_SHARE))
_FROM_START = list(starmap(slice, pairwise(_BLOCK_ENDS)))
_FROM_END = [slice(-block.stop, -block.start or None) for block in _FROM_START]


class Reuse(msgspec.Struct, gc=False):
    """Sizes are bytes of the prompt's JSON. Each field that is set becomes an attribute of that name."""

    prompt_bytes: int
    earlier_bytes: int  # the previous turn's prompt, by the conversation's shape
    repeated_bytes: int  # from its start, just as this process had sent them
    reusable_bytes: int  # could come from the cache, if nothing broke the prefix
    changed: str | None = None  # the kind of part that broke it
    changed_message: int | None = None  # its position, if it is a message
    unmarked: bool | None = None  # the API caches only up to a marker, and there is none


def _chained(*checksums: int) -> int:
    """A sum would not do: it often misses a change of order."""
    return hash(checksums)


class PrefixMemory:
    """It needs no lock: a race spoils one comparison."""

    def __init__(self) -> None:
        self._young: set[int] = set()
        self._old: set[int] = set()

    def compare(self, server: Hashable, prompt: Prompt, *, needs_marker: bool = False) -> Reuse:
        """Compare a prompt with those that were sent to this server and model, and remember it."""
        texts, kinds, first_message, earlier, is_marked = split_prompt(prompt)
        seed = hash(server)
        starts = [0, *accumulate(map(len, texts))]
        own = list(map(hash, zip(repeat(seed), texts)))
        opening = len(kinds) - kinds.count(HISTORY)  # the tools and the system prompt
        prefixes = list(accumulate(own[:opening], _chained, initial=seed))
        _, *histories = accumulate(own[opening:], _chained, initial=seed)
        prefixes += map(hash, zip(repeat(prefixes[-1]), histories))
        is_known = self._note(own)
        at = self._note(prefixes[1:]).index(False)
        system = tuple(own[kinds.count(TOOLS) : opening])
        del histories[: max(at - opening, 0)]  # those that were noted when they were new
        was_sent = self._note([*histories, *map(hash, zip(repeat(system), histories))])
        text = b"".join(texts[at : at + 1])  # the first part that we had not sent after this beginning
        head = self._known_bytes(text, _FROM_START, prefixes[at])
        repeated = starts[at] + head
        reuse = Reuse(starts[-1], starts[earlier], repeated, max(repeated, starts[earlier]))
        reuse.unmarked = (needs_marker and not is_marked) or None

        if at < (new_from := earlier or len(texts) - 1):  # what follows the last reply is new by nature
            is_history = kinds[at] == HISTORY
            tail = (
                len(text) if is_known[at] else 0 if is_history else self._known_bytes(text, _FROM_END, seed)
            )
            new_bytes = max(0, len(text) - head - tail)
            known_until = min(is_known.index(False, at + 1), new_from)
            # One known message after a new one is no sign: many sessions get the same result from a tool.
            is_sign = tail or not is_history or known_until > at + 2
            if is_sign and starts[known_until] - new_bytes - repeated >= BLOCK_BYTES:
                reuse.changed = kinds[at]
                if is_history and was_sent[0]:  # the same messages, after another opening that we also know
                    reuse.changed = TOOLS if was_sent[len(histories)] else SYSTEM
                elif at >= first_message:
                    reuse.changed_message = at - first_message
                reuse.reusable_bytes = starts[max(known_until, earlier)] - new_bytes
        return reuse

    def _known_bytes(self, text: bytes, blocks: Sequence[slice], seed: int) -> int:
        """How far from one end the text is the same as one that came before it."""
        whole = map(text.__getitem__, blocks[: bisect(_BLOCK_ENDS, len(text)) - 1])
        checksums = accumulate(map(hash, zip(repeat(seed), _BLOCK_ENDS, whole)))
        return _BLOCK_ENDS[self._note(checksums).index(False)]

    def _note(self, checksums: Iterable[int]) -> list[bool]:
        """Remember them. Return whether each was known, and then a False."""
        checksums = list(checksums)
        known = self._young.intersection(checksums) | self._old.intersection(checksums)
        self._young.update(checksums)
        if len(self._young) > MAX_CHECKSUMS:
            self._old = self._young
            self._young = set()
        return [*map(known.__contains__, checksums), False]
