"""A prompt in the parts that a prefix cache sees, in order: each tool, the system prompt, each message."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from .values import NOT_JSON

Prompt = dict[str, msgspec.Raw]  # the members of a request that hold it, as JSON that was never decoded

TOOLS, SYSTEM, HISTORY = "tools", "system", "history"
# In the order in which engines lay them out, so that a shared prefix of these is a shared prefix of tokens.
KIND_OF_MEMBER = {
    **dict.fromkeys(("tools", "toolConfig"), TOOLS),
    **dict.fromkeys(("system", "systemInstruction", "system_instruction", "instructions"), SYSTEM),
    **dict.fromkeys(("chat_history", "messages", "message", "contents", "input"), HISTORY),
    **dict.fromkeys(
        ("prompt", "inputs", "text", "input_ids", "input_prefix", "input_suffix", "inputText"), HISTORY
    ),
}

MAX_PARTS = 4096  # of one member; a longer list is taken whole
# A prompt may end in a few words, such as "{", with which the app begins the model's reply. That is no turn.
_MIN_LAST_REPLY_BYTES = 128

# Anthropic's and Bedrock's cache markers. Apps move them at each turn, which changes no token.
_MARKERS = (
    re.compile(rb', ?(?:"cache_control": ?\{[^{}]*\}|\{"cachePoint": ?\{[^{}]*\}\})'),
    re.compile(rb'"cache_control": ?\{[^{}]*\}, ?'),
)
# A message of one text block says the same as one with a plain string. Apps use the block to carry a marker,
# and send the string once the marker has moved on. The groups spell that second form.
_as_one_block = re.compile(
    rb'(\{(?:"(?:role|name|tool_call_id)": ?"[^"]*", ?)*"content": ?)\[\{'
    rb'(?:"type": ?"text", ?"text": ?(".*")|"text": ?(".*"), ?"type": ?"text")\}\]([^]]{0,200})'
).fullmatch


class _Message(msgspec.Struct, gc=False):
    role: Any = None
    type: Any = None  # the Responses API gives the model's calls and reasoning no role


_is_list_of_objects = re.compile(rb"\[\s*\{").match
_decode_list = msgspec.json.Decoder(list[msgspec.Raw]).decode
_decode_message = msgspec.json.Decoder(_Message).decode


class Parts(NamedTuple):
    texts: list[bytes]
    kinds: list[str]
    first_message: int  # a position in `texts`
    earlier: int  # so many come before the model's last reply: they were the previous turn's prompt
    is_marked: bool  # for caching; a conversation must be so among its messages


def split_prompt(prompt: Prompt) -> Parts:
    texts, kinds, marked = list[bytes](), list[str](), set[str]()
    for name, member in prompt.items():
        text = bytes(member)
        for marker in _MARKERS:
            text = marker.sub(b"", text) if b'"cache' in text else text
        if len(text) < len(member):
            marked.add(KIND_OF_MEMBER[name])
        try:
            items = _decode_list(text) if _is_list_of_objects(text) else ()
        except NOT_JSON:  # what was taken for a marker was none
            items = ()
        texts += map(bytes, items) if 0 < len(items) <= MAX_PARTS else [text]
        kinds += [KIND_OF_MEMBER[name]] * (len(texts) - len(kinds))
    first_message = len(kinds) - kinds.count(HISTORY)
    earlier = 0
    with suppress(IndexError, *NOT_JSON):  # it is plain text, or token ids
        if _decode_message(texts[first_message]).role in ("system", "developer"):
            kinds[first_message] = SYSTEM
        for at in range(len(texts) - 1 - (len(texts[-1]) < _MIN_LAST_REPLY_BYTES), first_message, -1):
            message = _decode_message(texts[at])
            if message.role in ("assistant", "model") or str(message.type).endswith(("_call", "reasoning")):
                earlier = at
            elif earlier:  # one reply may be several items
                break
    for at, block in enumerate(map(_as_one_block, texts)):
        if block and block.string.count(b'{"') == 2:  # no third object: `.*` can span several blocks
            texts[at] = b"".join(block.groups(b""))
    return Parts(texts, kinds, first_message, earlier, HISTORY in marked if earlier else bool(marked))
