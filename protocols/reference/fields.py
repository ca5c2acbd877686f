"""Section 1: reading fields, and refusing what breaks a rule."""

import math
import struct

import numpy as np

ZERO = bytes(32)


class Refusal(Exception):
    """The arguments are the error code and the rule's label or, if it has none, its section."""


def need(condition, code, label):
    if not condition:
        raise Refusal(code, label)


def blob(data):
    return struct.pack("<I", len(data)) + data


def identity(key):
    return key.public_key().public_bytes_raw()


class Reader:
    """Reads fields in order. As a context manager, it also refuses bytes after the last field."""

    def __init__(self, data):
        self.data, self.at = data, 0

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        need(error or self.at == len(self.data), "malformed", "F2")

    def take(self, size):
        need(size <= len(self.data) - self.at, "truncated", "F1")
        self.at += size
        return self.data[self.at - size : self.at]

    def uint(self, size):
        return int.from_bytes(self.take(size), "little")

    def choice(self, count=2):
        need((value := self.uint(1)) < count, "malformed", "F3")
        return value

    def array(self, dtype, *shape):
        data = self.take(np.dtype(dtype).itemsize * math.prod(shape))
        return np.frombuffer(data, dtype).reshape(shape)


def blobs(data):
    r, found = Reader(data), []
    while r.at < len(data):
        found.append(r.take(r.uint(4)))
    return found


def flags(members, count):
    return bytes(i in members for i in range(count))


def read_flags(r, count):
    """Return the positions of the flags that are set."""
    return [i for i in range(count) if r.choice()]
