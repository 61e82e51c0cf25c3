"""What is too large or too deep is refused at once, and what is merely large takes linear time."""

import time
import timeit

import numpy as np
import pytest
from support import hlo

import xlapy
from xlapy import limits
from xlapy.hlo import scanner
from xlapy.indexing import IndexingMap


def nested(inside, after, depth):
    return f"(d0) -> ({'(' * depth}{inside}{f'{after})' * depth}), domain: d0 in [0, 999]"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (f"x = {'(' * 65}{')' * 65} parameter(0)", "nested too deeply"),
        (f"x = f32[{','.join('1' * 33)}] parameter(0)", "rank of 33"),
        (f"x = f32[{2**24},{2**24 + 1}] parameter(0)", "too many"),
        (f"x = f32[{2**40},0] constant({{ {{}}, {{}} }})", "braces"),
        ("x = token[2] parameter(0)", "no dimensions"),
        (
            f"x = c64[{2**31 - 1}] parameter(0); y = c64[{2**31 - 1}] fft(x), fft_type=FFT, fft_length={{{2**31 - 1}}}",
            "y .* over 67,108,864 points",
        ),
        (f"x = f32[] {'ab' * 9999}()", r"^line 8: x = (ab)+a? \.\.\. .{,150}$"),
    ],
    ids=range(7),
)
def test_a_module_over_a_limit_is_refused(body, message):
    with pytest.raises(xlapy.XlapyError, match=message):
        xlapy.compile(hlo(body), "sim")


def test_the_size_of_a_text_is_checked_before_it_is_parsed(monkeypatch):
    with pytest.raises(xlapy.XlapyError, match="over 1,000,000 instructions"):
        xlapy.parse("x = f32[] negate(y)\n" * (limits.MAX_INSTRUCTIONS + 1))
    text = 'ENTRY e { x = f32[] parameter(0), metadata={op_name="a=(b) c=d[]"} }'
    monkeypatch.setattr(scanner, "MAX_INSTRUCTIONS", 1)
    assert len(xlapy.parse(text).entry.graph) == 1
    monkeypatch.setattr(scanner, "MAX_CHARACTERS", len(text) - 1)
    with pytest.raises(xlapy.XlapyError, match="characters"):
        xlapy.parse(text)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: xlapy.scan(lambda c, _: (c * x, None), x, length=2**31), "too long"),
        (lambda x: np.ones((1,) * 40, like=x) + x, "32 dimensions"),
    ],
)
def test_a_function_over_a_limit_is_refused(function, message):
    with pytest.raises(xlapy.XlapyError, match=message):
        xlapy.jit(function, backend="sim")(1.0)


@pytest.mark.parametrize(
    "text",
    [
        nested("d0", " floordiv 3 mod 7" * 15 + " + d0", 30),
        nested("d0", f" * {'9' * 39}" * 5, 30),
        7,
    ],
    ids=["divisions", "digits", "no text"],
)
def test_an_indexing_map_over_a_limit_is_refused(text):
    with pytest.raises(xlapy.XlapyError, match="indexing map"):
        IndexingMap.parse(text)


def test_a_huge_range_is_traced_without_being_made():
    module = xlapy.jit(lambda x: np.roll(np.arange(3, 2**40, like=x), 5)).lower(1)
    assert module.entry.root.array.dims == (2**40 - 3,)


def test_a_huge_window_over_small_constants_is_not_folded():
    window = f"size={10**9} pad=0_{10**9 - 1}"
    text = hlo(
        f"x = f32[2] constant({{1, 2}}); z = f32[] constant(0); y = f32[2] reduce-window(x, z), window={{{window}}}, to_apply=add_f32"
    )
    assert "reduce-window" in str(xlapy.compile(text, "sim").module)


def wide_tuple(n):
    parts = (f"x{i} = f32[] get-tuple-element(t), index={i}" for i in range(n))
    return hlo(f"t = ({','.join(['f32[]'] * n)}) parameter(0); {';'.join(parts)}")


def long_sum(n):
    names = [f"d{i}" for i in range(n)]
    domain = ", ".join(f"{name} in [0, 3]" for name in names)
    return f"({', '.join(names)}) -> ({' + '.join(names)}), domain: {domain}"


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        (xlapy.parse, lambda n: hlo("x = f32[] parameter(0), metadata={" + "/* " * 20 * n)),
        (xlapy.parse, lambda n: hlo('x = f32[] parameter(0), metadata={"' + '\\"' * 20 * n)),
        (xlapy.parse, wide_tuple),
        (IndexingMap.parse, long_sum),
    ],
    ids=["open comments", "open strings", "wide tuple", "long sum"],
)
def test_parsing_takes_linear_time(parse, text):
    def attempt(n):
        try:
            parse(text(n))
        except xlapy.XlapyError as error:
            assert "ends inside" in str(error)

    def seconds(n):
        """`timeit` keeps the collector from walking all that earlier tests have left."""
        return timeit.timeit(lambda: attempt(n), timer=time.thread_time, number=1)

    assert seconds(3000) < 30 * seconds(300) + 0.5
