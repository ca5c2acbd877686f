"""`secagg.segments`, on any bytes."""

import os
from hashlib import sha256

import pytest
from support import refused

import secagg
from secagg import segments
from secagg.errors import UsageError


@pytest.mark.parametrize("size", [0, 1, 4 * 2**20, 9 * 2**20])
def test_segments_carry_any_bytes_within_4_mib(size):
    data = os.urandom(size)
    parts = list(segments.split(data))
    assert max(map(len, parts)) <= 4 * 2**20
    assert segments.join(reversed(parts)) == data


def test_a_bad_segment_is_named():
    parts, others = (list(segments.split(os.urandom(500), 200)) for _ in range(2))
    for code, replacement in [
        ("missing", []),
        ("truncated", [parts[2][:-1]]),
        ("altered", [parts[2][:-1] + bytes([parts[2][-1] ^ 1])]),
        ("altered", [parts[2] + b"x"]),
        ("foreign", [others[2]]),
    ]:
        with refused(code, "segment 2"):
            segments.join([*replacement, *parts[:2], *parts[3:]])


def test_no_flipped_bit_in_a_segment_goes_unnoticed():
    first, second = segments.split(b"0123456789", 98)
    for position in range(len(first)):
        damaged = bytearray(first)
        damaged[position] ^= 1
        with pytest.raises(secagg.errors.MessageError):
            segments.join([damaged, second])


def test_segments_with_sound_checksums_and_other_content():
    first, second = segments.split(b"0123456789", 98)
    other = second[:61] + sha256(second[:61] + sha256(b"xxxxx").digest()).digest() + b"xxxxx"
    for code, words, parts in [
        ("missing", "every", []),
        ("altered", "two copies", [first, second, other]),
        ("altered", "do not add up", [first, other]),
    ]:
        with refused(code, words):
            segments.join(parts)


def test_one_byte_string_is_not_a_list_of_segments():
    with pytest.raises(UsageError, match="not as one byte string"):
        segments.join(b"one")
