"""Explanations, drawings and the report."""

import json
import re
import shutil
import subprocess
from html import unescape
from xml.etree import ElementTree as ET

import numpy as np
import pytest
from support import ROOT, hlo

import xlapy
from xlapy.__main__ import main
from xlapy.explain import draw, explain, step_through

SOFTMAX = (ROOT / "examples/softmax.hlo").read_text()
TWO_KERNELS = hlo("""
x = f32[4096,4096] parameter(0); zero = f32[] constant(0)
e = f32[4096,4096] exponential(x)
total = f32[] reduce(e, zero), dimensions={0,1}, to_apply=add_f32
totals = f32[4096,4096] broadcast(total), dimensions={}
unused = f32[4096,4096] negate(x)
ROOT y = f32[4096,4096] divide(x, totals)
""")


def test_why_gives_both_times_of_a_fusion_by_name_or_by_line():
    story = explain(SOFTMAX)
    verdict = story.why("weights", "total")
    assert verdict.fused
    assert verdict.cost_of_forcing == verdict.apart - verdict.together > 0
    lines = [line.split(" = ")[0].strip() for line in SOFTMAX.splitlines()]
    assert story.why(lines.index("weights") + 1, lines.index("total") + 1).apart == verdict.apart


def test_why_says_what_keeps_instructions_apart():
    story = explain(TWO_KERNELS)
    assert not story.why("e", "y").fused
    assert "removes unused" in story.why("unused", "y").reason
    with pytest.raises(xlapy.XlapyError, match="no instruction named 'absent'"):
        story.why("absent", "y")


def test_a_shared_constant_does_not_join_two_calls():
    def centred_weights(x):
        weights = x / x.sum(axis=1, keepdims=True)
        return weights - weights.mean(axis=0)

    story = explain(xlapy.jit(centred_weights).lower(np.zeros((4096, 4096), np.float32)))
    assert story.why("sum", "mean").apart is not None
    assert all(d.fused_seconds is None for d in story.decisions if "third kernel" in d.reason)
    assert len(set(map(str, story.decisions))) == len(story.decisions)
    with pytest.raises(xlapy.XlapyError, match="nearest names are mean"):
        story.why("sum", "means")


def test_stepping_shows_a_loops_counter():
    x, total = np.ones((4, 128), np.float32), xlapy.jit(lambda x: x.sum(axis=1), backend="sim")
    shuffles = [s for s in step_through(total.executable(x), x) if "shfl_xor" in s.text]
    assert [s["level"][0, 0] for s in shuffles] == [0, 1, 2, 3, 4]
    with pytest.raises(xlapy.XlapyError, match="expected an Executable"):
        step_through(total, x)


def test_a_kernel_has_its_bytes_flops_maps_and_ptx():
    text = hlo("""
    x = f32[512,1024] parameter(0); flat = f32[524288] reshape(x); n = f32[524288] negate(flat)
    back = f32[512,1024] reshape(n); y = f32[512,1024] exponential(back)
    """)
    (kernel,) = explain(text, options=xlapy.Options(disable=["algebraic_simplifier"])).kernels
    assert (kernel.bytes, kernel.flops) == (2 * 4 * 524288, 2 * 524288)
    (access,) = kernel.maps
    assert "floordiv" in str(access.composed)
    assert str(access.simplified).startswith("(d0, d1) -> (d0, d1)")
    assert "ex2" in kernel.ptx()


def test_drawings_are_svg_and_large_ones_fold_by_fusion():
    def nodes(drawing):
        return sum("node" in x.get("class", "").split() for x in ET.fromstring(drawing).iter())

    def chain(x):
        for _ in range(40):
            x = np.tanh(x) + x
        return x

    assert nodes(xlapy.parse(SOFTMAX)._repr_svg_()) == 8
    assert "<svg" in xlapy.compile(SOFTMAX, "sim")._repr_html_()
    story = explain(xlapy.jit(chain).lower(np.ones(9, np.float32)))
    assert (nodes(draw(story.stages[0].module)), nodes(draw(story.module))) == (81, 2)


def test_text_from_the_input_stays_text_in_the_report():
    hostile = "</script><img src=x>{{script}}"
    text = f"// {hostile}\n" + SOFTMAX.replace(
        "exponential(shifted)", f'exponential(shifted), metadata={{op_name="{hostile}"}}'
    )
    page = explain(text).html()
    assert "<img" not in page
    assert page.count("</script>") == 1
    assert hostile in unescape(page)
    assert not re.search(r"""(src|href)=["']""", page)


PROBE = """<script>
const line = all("#source .line").find((x) => x.textContent.includes("exponential"));
line.click();
const lit = (selector) => all(selector).map((x) => x.textContent.trim());
const found = { code: lit("#kernels .line.lit"), nodes: lit("#passes .node.lit") };
document.querySelector("[data-tab=queue]").click();
document.dispatchEvent(new KeyboardEvent("keydown", { key: "ArrowDown" }));
found.step = lit("#queue .picked td");
document.body.textContent = JSON.stringify(found);
</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="it needs Chromium")
def test_a_click_on_a_source_line_lights_up_its_kernel_line(tmp_path):
    page = tmp_path / "report.html"
    assert main(["explain", str(ROOT / "examples/softmax.hlo"), "--html", str(page)]) == 0
    page.write_text(page.read_text("utf-8") + PROBE, "utf-8")
    flags = "--headless", "--no-sandbox", f"--user-data-dir={tmp_path}", "--dump-dom"
    dom = subprocess.run(
        ["chromium", *flags, page.as_uri()], capture_output=True, text=True, check=True, timeout=60
    ).stdout
    found = json.loads(unescape(re.search(r"<body>(.*)</body>", dom)[1]))
    assert [line.split(" = ")[0] for line in found["code"]] == ["weights"]
    assert found["nodes"]
    assert all(node.startswith("weights") for node in found["nodes"])
    assert found["step"][0] == "1"
