import json
from xml.etree import ElementTree

import pytest

from benchmarks import chart


def test_bars_and_labels_follow_the_results():
    case = {"case": "<f16> 1000×1000×1000 NT", "microseconds": 4, "peer_microseconds": 5}
    svg = chart.draw_gemm({"device": "A & B", "torch": "2", "suites": {"headline": [case]}})
    root = ElementTree.fromstring(svg)
    assert {"<f16> 1000×1000×1000 NT", "500", "400", "1.25×"} <= set(root.itertext())
    ours, peer = (float(bar.get("width")) for bar in root.findall("{*}rect")[-2:])
    assert ours / peer == pytest.approx(1.25)


def test_attention_panels_follow_the_results():
    def result(microseconds, faults=()):
        times = {"microseconds": microseconds, "peer_microseconds": 6, "others": {"cudnn": 6}}
        return {
            "case": "c",
            "flop": 3e9,
            "sizes": {"keys": 2048, "size": 64},
            "faults": faults,
        } | times

    run = {"device": "A", "torch": "2", "suites": {"forward": [result(5)], "causal": [result(4)]}}
    root = ElementTree.fromstring(chart.draw_attention(run))
    assert {"2k", "1.20×", "1.50×", "cuDNN", "Causal, head size 64"} <= set(root.itertext())
    ours, peer = (float(bar.get("height")) for bar in root.findall("{*}rect")[-2:])
    assert ours / peer == pytest.approx(1.5)
    run["suites"]["causal"] = [result(4, ["wrong result"])]
    with pytest.raises(ValueError, match="failed, so it is not drawn"):
        chart.draw_attention(run)


@pytest.mark.parametrize("path", chart.stored(), ids=lambda path: path.stem)
def test_the_readmes_charts_are_those_of_the_saved_results(path):
    drawn = chart.DRAW[path.stem](json.loads(path.read_text("utf-8")))
    shown = (chart.CHARTS / f"{path.stem}.svg").read_text("utf-8")
    assert shown == drawn, "run python -m benchmarks.chart"
