"""Turns the comparison's samples into medians and ratios, a table and a chart."""

from html import escape
from statistics import median
from typing import Any

from timing import figure, percentile
from workloads import WORKLOADS, Workload

Row = dict[str, Any]
Summary = dict[str, dict[str, Row]]  # by workload, then by system


def summarise(systems: dict[str, dict[str, Any]], layout: str) -> Summary:
    summary = {}
    for name, workload in WORKLOADS.items():
        rows = {
            key: _row(workload, system, system["samples"][name])
            for key, system in systems.items()
            if name in system["samples"]
        }
        if rows:
            _rank(workload, rows, workload.targets.get(layout))
            summary[name] = rows
    return summary


def _row(workload: Workload, system: dict[str, Any], samples: list[float]) -> Row:
    return {
        "title": system["title"],
        "is_peer": system["is_peer"],
        "median": median(samples),
        "p99": percentile(samples, 0.01 if workload.is_rate else 0.99),  # the slow end of either
        "samples": len(samples),
    }


def _rank(workload: Workload, rows: dict[str, Row], target: float | None) -> None:
    """Adds how many times better each row is than the best peer and than Restate, and the verdict."""
    peers = [row["median"] for row in rows.values() if row["is_peer"]]
    bases = {"ratio": (max if workload.is_rate else min)(peers, default=0)}
    bases["over_restate"] = rows.get("restate", {}).get("median", 0)
    for key, row in rows.items():
        for name, base in bases.items():
            if base > 0 and row["median"] > 0:  # an overhead lost in the noise has no ratio
                row[name] = row["median"] / base if workload.is_rate else base / row["median"]
        if key == "forerun" and target and "over_restate" in row:
            row |= {"target": target, "met": row["over_restate"] >= target}


def as_text(systems: dict[str, dict[str, Any]], summary: Summary) -> str:
    lines = []
    for name, rows in summary.items():
        heads = f"{'median':>8}{'p99':>8}{'samples':>9}{'vs best peer':>14}{'vs Restate':>14}"
        lines.append(f"{WORKLOADS[name].title:40}{heads}")
        for row in rows.values():
            line = f"  {row['title']:38}{figure(row['median']):>8}{figure(row['p99']):>8}{row['samples']:>9}"
            for ratio in ("ratio", "over_restate"):
                line += f"{row[ratio]:>13.2f}x" if ratio in row else " " * 14
            if "target" in row:
                line += f"  target {row['target']}x: {'met' if row['met'] else 'MISSED'}"
            lines.append(line.rstrip())
        lines.append("")
    for system in systems.values():
        problems = [f"{word} ({system[word]})" for word in ("skipped", "failed") if word in system]
        lines.append(f"{system['title']}: {problems[0] if problems else system['version']}")
    return "\n".join(lines)


PANEL_WIDTH, LABEL_WIDTH, BAR_WIDTH, LINE = 440, 150, 220, 20


def as_svg(summary: Summary, machine: str) -> str:
    """A panel of bars for each workload, two panels across."""
    panel_height = LINE * (max(map(len, summary.values()), default=0) + 2)
    width, height = 2 * PANEL_WIDTH + LINE, panel_height * ((len(summary) + 1) // 2) + 2 * LINE
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'font-family="sans-serif" font-size="12" fill="#1f2328">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for index, (name, rows) in enumerate(summary.items()):
        x, y = LINE + index % 2 * PANEL_WIDTH, 1.5 * LINE + index // 2 * panel_height
        parts += [f'<g transform="translate({x} {y})">', *_panel(WORKLOADS[name], rows), "</g>"]
    parts.append(f'<text x="{LINE}" y="{height - 12}">Medians, with fsync on. {escape(machine)}.</text>')
    return "\n".join([*parts, "</svg>\n"])


def _panel(workload: Workload, rows: dict[str, Row]) -> list[str]:
    better = "more" if workload.is_rate else "less"
    parts = [f'<text><tspan font-weight="bold">{escape(workload.title)}</tspan> ({better} is better)</text>']
    longest = max(abs(row["median"]) for row in rows.values())
    for line, (key, row) in enumerate(rows.items(), 1):
        y, length = line * LINE, max(1, round(BAR_WIDTH * row["median"] / longest))
        colour = "#9aa4af" if row["is_peer"] else "#0b5cd5" if key == "forerun" else "#8fb8f2"
        parts += [
            f'<text y="{y}">{escape(row["title"])}</text>',
            f'<rect x="{LABEL_WIDTH}" y="{y - 11}" width="{length}" height="14" fill="{colour}"/>',
            f'<text x="{LABEL_WIDTH + length + 5}" y="{y}">{figure(row["median"])}</text>',
        ]
    return parts
