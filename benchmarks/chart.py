"""Draws the README's charts, from saved runs of benchmarks.gemm and benchmarks.attention.

python -m benchmarks.chart [RESULTS.json [CHART.svg]]
"""

import argparse
import json
import math
import re
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from looptir.ir.files import write_text
from looptir.ir.text.highlight import escape

ROOT = Path(__file__).parents[1]
RESULTS, CHARTS = ROOT / "benchmarks" / "results", ROOT / "docs" / "images"

WIDTH, MARGIN = 840, 24
LEFT, SPAN = 290, 420  # where the bars start, and the length of the longest
TOP, ROW, BAR = 92, 36, 12
TICK = 250  # TFLOP/s
OURS, PEER, INK, FAINT, RULE = "#2f7de1", "#b6bec8", "#1f2328", "#59636e", "#e7ebef"
RIGHT, MIDDLE, BOLD = 'text-anchor="end"', 'text-anchor="middle"', 'font-weight="600"'
PANEL, PLOT, AXIS = 196, 120, 36  # a panel's height, its tallest bar, and room for the scale
PEERS = {"cudnn": "cuDNN", "flash": "FlashAttention-2", "flex": "FlexAttention"}


class Row(NamedTuple):
    case: str
    ours: float  # TFLOP/s, like the peer's
    peer: float


def headline(results: dict[str, Any]) -> Iterator[Row]:
    for result in results["suites"]["headline"]:
        sizes = re.search(r"\d+(×\d+)+", result["case"])
        if sizes is None:
            raise ValueError(f"the case {result['case']!r} names no M×N×K")
        flop = 2 * math.prod(map(int, sizes[0].split("×")))
        speeds = (flop / result[key] / 1e6 for key in ("microseconds", "peer_microseconds"))
        yield Row(result["case"], *speeds)


def text(x: float, y: float, content: str, size: int = 12, fill: str = INK, extra: str = "") -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" font-size="{size}" fill="{fill}" {extra}'
    return f"<text {place.strip()}>{escape(content)}</text>"


def box(x: float, y: float, width: float, height: float, fill: str, radius: int = 2) -> str:
    size = f'width="{width:.1f}" height="{height:.1f}"'
    return f'<rect x="{x:.1f}" y="{y:.1f}" {size} rx="{radius}" fill="{fill}"/>'


def heading(title: str, subtitle: str, height: int) -> list[str]:
    return [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        f'viewBox="0 0 {WIDTH} {height}" role="img" font-family="system-ui, sans-serif">',
        f"<title>{title}</title>",
        box(0, 0, WIDTH, height, "#fff", radius=10),
        text(MARGIN, 36, title, 17, extra=BOLD),
        text(MARGIN, 56, subtitle, 12, FAINT),
    ]


def draw_gemm(results: dict[str, Any]) -> str:
    rows = list(headline(results))
    fastest = max(max(row.ours, row.peer) for row in rows)
    scale = SPAN / fastest
    bottom = TOP + ROW * len(rows)
    height = bottom + 40
    mean = statistics.geometric_mean(row.ours / row.peer for row in rows)
    title = f"GEMM at {mean:.2f}× the speed of cuBLAS (geometric mean)"
    parts = [
        *heading(title, f"{results['device']}; cuBLAS by PyTorch {results['torch']}", height),
        text(MARGIN, TOP - 10, "Inputs, M×N×K, layout", 11, FAINT),
        text(WIDTH - MARGIN, TOP - 10, "Ratio", 11, FAINT, RIGHT),
        text(LEFT - 20, bottom + 16, "TFLOP/s", 11, FAINT, RIGHT),
    ]
    for x, name, fill in ((LEFT, "looptir", OURS), (LEFT + 80, "cuBLAS", PEER)):
        parts += [box(x, TOP - 20, BAR, BAR, fill), text(x + 18, TOP - 10, name)]
    for speed in range(0, int(fastest) + 1, TICK):
        x = LEFT + speed * scale
        parts.append(box(x, TOP, 1, bottom - TOP, RULE, radius=0))
        parts.append(text(x, bottom + 16, f"{speed:,}", 11, FAINT, MIDDLE))
    for number, row in enumerate(rows):
        middle = TOP + ROW * (number + 0.5)
        parts.append(text(MARGIN, middle + 4, row.case))
        for y, speed, fill, ink in (
            (middle - BAR - 1, row.ours, OURS, INK),
            (middle + 1, row.peer, PEER, FAINT),
        ):
            parts.append(box(LEFT, y, speed * scale, BAR, fill))
            parts.append(text(LEFT + speed * scale + 5, y + 10, f"{speed:,.0f}", 10, ink))
        ratio = f"{row.ours / row.peer:.2f}×"
        parts.append(text(WIDTH - MARGIN, middle + 4, ratio, 13, extra=f"{RIGHT} {BOLD}"))
    return "\n".join([*parts, "</svg>\n"])


def speeds(result: dict[str, Any]) -> Row:
    if result["faults"]:
        raise ValueError(f"{result['case']} failed, so it is not drawn: {result['faults'][0]}")
    ours, peer = (
        result["flop"] / result[key] / 1e6 for key in ("microseconds", "peer_microseconds")
    )
    return Row(f"{result['sizes']['keys'] / 1024:g}k", ours, peer)


def columns(left: float, base: float, width: float, rows: list[Row], scale: float) -> Iterator[str]:
    """A pair of upright bars for each row, with its ratio above and its name below."""
    for number, row in enumerate(rows):
        x = left + width * (number + 0.5) / len(rows)
        for start, speed, fill in ((x - BAR - 3, row.ours, OURS), (x + 1, row.peer, PEER)):
            yield box(start, base - speed * scale, BAR + 2, speed * scale, fill)
        above = base - max(row.ours, row.peer) * scale - 5
        yield text(x, above, f"{row.ours / row.peer:.2f}×", 11, extra=f"{MIDDLE} {BOLD}")
        yield text(x, base + 15, row.case, 11, FAINT, MIDDLE)


def draw_attention(results: dict[str, Any]) -> str:
    """A panel for each head size, without a mask and then causal."""
    suites = {"Full": results["suites"]["forward"], "Causal": results["suites"]["causal"]}
    every = [result for suite in suites.values() for result in suite]
    full, causal = (
        statistics.geometric_mean([row.ours / row.peer for row in map(speeds, suite)])
        for suite in suites.values()
    )
    fastest = max(max(row.ours, row.peer) for row in map(speeds, every))
    scale, sizes = PLOT / fastest, sorted({result["sizes"]["size"] for result in every})
    width = (WIDTH - MARGIN - AXIS) / len(sizes) - MARGIN
    ran = [name for key, name in PEERS.items() if any(key in result["others"] for result in every)]
    title = f"Attention at {full:.2f}× the speed of the fastest peer, and {causal:.2f}× when causal"
    subtitle = (
        f"{results['device']}, PyTorch {results['torch']}; bfloat16 forward, untuned; "
        "TFLOP/s by length, and geometric means"
    )
    parts = heading(title, subtitle, TOP + 2 * PANEL + 4)
    peer = f"The fastest of {', '.join(ran)}" if len(ran) > 1 else ran[0]
    for x, name, fill in ((MARGIN, "looptir", OURS), (MARGIN + 80, peer, PEER)):
        parts += [box(x, TOP - 20, BAR, BAR, fill), text(x + 18, TOP - 10, name)]
    for line, (kind, suite) in enumerate(suites.items()):
        top = TOP + line * PANEL
        base, ticks = top + PANEL - 28, range(0, int(fastest) + 1, TICK)
        parts += [text(AXIS + 16, base - n * scale + 4, str(n), 11, FAINT, RIGHT) for n in ticks]
        for number, size in enumerate(sizes):
            left = MARGIN + AXIS + number * (width + MARGIN)
            rows = [speeds(result) for result in suite if result["sizes"]["size"] == size]
            parts.append(text(left, top + 22, f"{kind}, head size {size}"))
            parts += [box(left, base - n * scale, width, 1, RULE, radius=0) for n in ticks]
            parts += columns(left, base, width, rows, scale)
    return "\n".join([*parts, "</svg>\n"])


DRAW = {"gemm": draw_gemm, "attention": draw_attention}


def stored() -> list[Path]:
    return [path for path in sorted(RESULTS.glob("*.json")) if path.stem in DRAW]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", nargs="?", type=Path, help="by default, each stored run")
    parser.add_argument("chart", nargs="?", type=Path)
    options = parser.parse_args()
    for path in [options.results] if options.results else stored():
        results = json.loads(path.read_text("utf-8"))
        name = "gemm" if "headline" in results["suites"] else "attention"
        write_text(options.chart or CHARTS / f"{name}.svg", DRAW[name](results))


if __name__ == "__main__":
    main()
