"""JSON parsed only as deep as needed. What is left as `Raw` passes through as it was written."""

import json
import re
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Any

import msgspec
from msgspec import Raw

Members = dict[str, Raw]
"""An object's members, one level deep. Of duplicate keys the last stays, so encoding collapses them."""

SHORT = 4096

_encode = msgspec.json.Encoder().encode
_encode_sorted = msgspec.json.Encoder(order="sorted").encode
_decode = msgspec.json.Decoder().decode
_decode_members = msgspec.json.Decoder(Members).decode
_decode_items = msgspec.json.Decoder(list[Raw]).decode

# msgspec refuses an escaped lone surrogate, which JavaScript peers send, but skips over its unescaped
# bytes. So such an escape is unescaped on the way in and escaped again on the way out.
_ESCAPE = re.compile(rb"\\(?:\\|u(?i:d[89ab]..)\\u(?i:d[c-f]..)|u((?i:d[89a-f][0-9a-f]{2})))")
_SURROGATE = re.compile(rb"\xed[\xa0-\xbf][\x80-\xbf]")
_SURROGATE_LEAD = 0xED

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_STEP = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}


def mask_surrogates(data: bytes) -> bytes:
    return _ESCAPE.sub(lambda m: chr(int(m[1], 16)).encode(errors="surrogatepass") if m[1] else m[0], data)


def encode(value: object) -> bytes:
    data = _encode(value)
    if _SURROGATE_LEAD in data:
        return _SURROGATE.sub(lambda m: b"\\u%x" % ord(m[0].decode(errors="surrogatepass")), data)
    return data


def encode_as_unicode(value: object) -> bytes:
    """With U+FFFD for each lone surrogate, for a reader that would refuse one."""
    data = _encode(value)
    return _SURROGATE.sub("\ufffd".encode(), data) if _SURROGATE_LEAD in data else data


def canonical(value: object) -> bytes:
    """The same bytes for equal values, whatever the order of their keys."""
    try:
        return _encode_sorted(value)
    except UnicodeEncodeError:
        return mask_surrogates(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())


def raw(value: object) -> Raw:
    try:
        return Raw(_encode(value))
    except UnicodeEncodeError:
        return Raw(mask_surrogates(json.dumps(value).encode()))


def raw_members(values: Mapping[str, object]) -> Members:
    return {key: raw(value) for key, value in values.items()}


def parse(data: Raw | bytes | None) -> Any:
    """The whole value, from JSON known to be well formed. None if it is absent."""
    if data is None:
        return None
    try:
        return _decode(data)
    except ValueError:  # a lone surrogate, bad UTF-8, or a number past a double's range
        return json.loads(encode(Raw(bytes(data))).decode(errors="replace"), parse_int=_int)


def _int(digits: str) -> float:
    return int(digits) if len(digits) < 400 else float(digits)


def text(data: Raw | None) -> str | None:
    """The value if it is a string with a UTF-8 form."""
    if data is None:
        return None
    try:
        value = _decode(data)
    except ValueError:
        return None
    return value if type(value) is str else None


def members(data: Raw | bytes | None) -> Members:
    """The members of an object. Empty for anything else."""
    return {} if data is None else members_or_none(data) or {}


def members_or_none(data: Raw | bytes) -> Members | None:
    """None for anything but an object whose keys are all text."""
    try:
        return _decode_members(data)
    except ValueError:
        return None


def items(data: Raw | None) -> list[Raw] | None:
    """The items of an array. None for anything else."""
    try:
        return _decode_items(data or b"")
    except ValueError:
        return None


def is_deeper(data: bytes, limit: int) -> bool:
    if len(data) <= limit or _count_up_to(data, b"{", limit) + _count_up_to(data, b"[", limit) <= limit:
        return False
    structure = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    brackets = b"".join(structure.replace(b'""', b"").split(b'"')[::2])
    return max(accumulate(map(_DEPTH_STEP.__getitem__, brackets)), default=0) > limit


def are_deeper(values: Iterable[Raw], limit: int) -> bool:
    """The bulk of a long body is mostly one string, which needs no scan."""
    return limit < 0 or any(memoryview(each)[0] in b"{[" and is_deeper(bytes(each), limit) for each in values)


def _count_up_to(data: bytes, byte: bytes, limit: int) -> int:
    if len(data) < SHORT:
        return data.count(byte)
    # find() crosses a long string many times faster than count() does.
    found, position = 0, data.find(byte)
    while position >= 0 and found <= limit:
        found, position = found + 1, data.find(byte, position + 1)
    return found


def fold(key: str) -> str:
    """One form for all the spellings that a case-insensitive parser, such as Go's, takes for the same key."""
    return key.upper().casefold()
