"""Each condition on a layout, and on a proposal's flags, one by one.

The tests generate these cases afresh. They are not in the committed files, which have one vector
for each kind of fault.
"""

from .rounds import ROBUST, Draft, Round, W, add
from .suite import step


def shaped(*shapes):
    return {"tensors": [(b"%d" % i, 2, 0, i, shape) for i, shape in enumerate(shapes)]}


def beside_w(*tensors):
    return {"tensors": [W, *tensors]}


def refused():
    for label, name, changes in [
        *(("F3", f"{flag} of 2", ROBUST | {flag: 2}) for flag in ("all_pairs", "rooted")),
        ("F3", "container 3", {"container": 3}),
        ("F3", "kind 4", beside_w((b"x", 2, 4, 1, ()))),
        ("P3", "declared in a sum", {"mode": 1, "declared": 1}),
        ("A3", "65,537 tensors", shaped(*[()] * 65537)),
        ("A3", "two tensors in container 2", {"container": 2}),
        ("A3", "a name not in UTF-8", beside_w((b"\xff", 2, 0, 1, ()))),
        ("A3", "huge axes beside a zero", shaped((1,), (0, 2**17, 2**17 + 1))),
        ("A3", "too many values in all", shaped((2**34,), (1,))),
        ("A3", "a float of the kind integer", beside_w((b"x", 2, 3, 1, ()))),
        ("A3", "an owner that is tied", beside_w((b"x", *W[1:]), (b"y", 2, 0, 1, (2,)))),
        ("A3", "an owner of another shape", beside_w((b"x", 2, 0, 0, (1, 2)))),
        ("A3", "an owner of another dtype", beside_w((b"x", 3, 0, 0, (2,)))),
        ("A3", "an owner of another kind", beside_w((b"x", 2, 1, 0, (2,)))),
        ("A3", "robust, no parameters", ROBUST | {"keys": 2, "tensors": [(b"w", 2, 1, 0, (2,))]}),
    ]:
        announcement = Draft(**changes).announcement
        add(label, name, "client", step("announcement", announcement, code="malformed"))


def accepted():
    Round(**shaped((1,) * 32)).add("A3", "32 axes", "client")
    Round(**beside_w((b"x", *W[1:]))).add("A3", "a tie", "client")


SECTIONS = refused, accepted
