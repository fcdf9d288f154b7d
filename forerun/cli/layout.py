"""Lays out the views as text."""

import math
import time
from collections.abc import Iterator, Sequence

from forerun.cli.hints import Hints
from forerun.cli.terminal import block, line, moment, relative, span, status, table, value
from forerun.views.shapes import DamagedRun, Error, Json, MapProgress, RunDetail, RunSummary, Span, Wait

_BAR = 20
_BRIEF = 80
_LONG = 2000
_WAITS_SHOWN = 20


def runs(rows: Sequence[RunSummary], header: bool = True) -> str:
    cells = [
        (
            line(run["id"]),
            line(run["workflow"]),
            status(run["status"]),
            moment(run["created_at"]),
            span((run["ended_at"] or time.time()) - run["created_at"]),
            line(run["detail"], _BRIEF),
        )
        for run in rows
    ]
    head = [("ID", "WORKFLOW", "STATUS", "STARTED", "TIME", "DETAIL")] if header and rows else []
    return table([*head, *cells])


def detail(run: RunDetail, hints: Hints, whole: bool) -> str:
    sections = [table(_facts(run, None if whole else _LONG))]
    if run["maps"]:
        sections.append("Maps\n" + _indented("\n".join(map(map_progress, run["maps"]))))
    if run["timeline"]:
        left_out = run["span_count"] - len(run["timeline"])
        title = f"Timeline (--all shows {left_out:,} earlier)" if left_out else "Timeline"
        sections.append(f"{title}\n{_timeline(run)}")
    if run["children"]:
        sections.append(f"Children ({run['child_count']:,})\n{_indented(runs(run['children']))}")
    if run["unread"]:
        sections.append(_unread(run, None if whole else _LONG))
    if run["error"]:
        sections.append(f"Error\n{error(run['error'], '  ')}")
    if run["forks"]:
        sections.append(f"Forks\n{_indented(runs(run['forks']))}")
    elif run["status"] in ("failed", "cancelled"):
        fork = hints.command("fork", run["id"], options=("--workflow", "FILE.py:NAME"))
        sections.append(f"To go on from there: {hints.command('retry', run['id'])}\nWith fixed code: {fork}")
    if waits := run["waits"]:
        shown = [wait(run["id"], each, hints) for each in (waits if whole else waits[:_WAITS_SHOWN])]
        more = [f"{len(waits) - len(shown):,} more, which --all shows"] if len(shown) < len(waits) else []
        sections.append("Waits for\n" + _indented("\n".join(shown + more)))
    return "\n\n".join(sections)


def map_progress(progress: MapProgress) -> str:
    """One line. In its bar, `#` stands for items that are done, and `x` for those that have failed."""
    total, done, failed = progress["total"], progress["done"], progress["failed"]
    bar = share = ""
    if total:
        ended = max(_BAR * (done + failed) // total, bool(failed))
        crosses = min(math.ceil(_BAR * failed / total), ended)
        bar, share = f" [{'#' * (ended - crosses) + 'x' * crosses:.<{_BAR}}]", f" of {total:,}"
    last = f"{progress['running']:,} running" if progress["status"] == "running" else progress["status"]
    last = "stopped" if last == "failed" else last
    return f"{line(progress['name'], _BRIEF // 2)}{bar} {done:,}{share} done, {failed:,} failed, {last}"


def error(failure: Error, indent: str = "") -> str:
    return block(failure["traceback"] or f"{failure['kind']}: {failure['message']}", indent)


def wait(run_id: str, wait: Wait, hints: Hints) -> str:
    rows = [line(wait["text"]) + (f" at {relative(due)}" if (due := wait.get("due")) else "")]
    if wait["kind"] == "suspension":
        rows[0] += f" to {value(wait['request'], _LONG)}"
    if failure := wait.get("error"):
        rows.append(f"  last error: {_brief_error(failure)}")
    if wait.get("token"):
        rows.append(f"  token: {line(wait['token'])}")
    if wait.get("schema"):
        rows.append(f"  schema: {value(wait['schema'], _LONG)}")
    if command := hints.ending(run_id, wait):
        rows.append(f"  {command}")
    return "\n".join(rows)


def event(event: Json) -> str:
    """One line for what `export.readable` gives."""
    skipped = ("type", "at", "digest", "began")
    fields = {name: each for name, each in event.items() if name not in skipped and each is not None}
    if failure := fields.get("failure"):
        fields["failure"] = f"{failure['kind']}: {failure['message']}"
    words = " ".join(f"{name}={value(each, 2 * _BRIEF)}" for name, each in fields.items())
    return f"{moment(event['at'])}.{int(event['at'] % 1 * 1000):03}  {event['type']:<16} {words}".rstrip()


def remains(run: DamagedRun, limit: int | None) -> str:
    """For a run that can't be read whole. It shows the last `limit` events."""
    facts = [
        ("Run", line(run["id"])),
        ("Workflow", f"{line(run['workflow'])} (code version {line(run['version'])})"),
        ("Status", status(run["status"]) + (f": {line(run['detail'])}" if run["detail"] else "")),
        ("Started", relative(run["created_at"])),
        *[(name.title(), value(run[name], _LONG)) for name in ("attributes", "result") if run[name]],
        ("Damaged entries", line(", ".join(map(str, run["damaged_entries"])) or "none", _LONG)),
    ]
    events = run["events"][-limit:] if limit else run["events"]
    title = f"Readable events ({len(events):,} of {len(run['events']):,})"
    return "\n".join([table(facts), "", title, *(f"  {event(each)}" for each in events)])


def _facts(run: RunDetail, limit: int | None) -> Iterator[tuple[str, str]]:
    yield "Run", line(run["id"])
    yield "Workflow", f"{line(run['workflow'])} (code version {line(run['version'])})"
    remark = "cancelling" if run["cancelling"] else run["detail"]
    yield "Status", status(run["status"]) + (f": {line(remark, 3 * _BRIEF)}" if remark else "")
    yield "Started", relative(run["created_at"]) + (", and has continued as new" if run["continued"] else "")
    if run["ended_at"]:
        yield "Ended", f"{moment(run['ended_at'])} (after {span(run['ended_at'] - run['created_at'])})"
    for name in ("parent", "forked_from", "retries", "queue", "holder"):
        if run[name]:
            yield name.replace("_", " ").capitalize(), line(run[name])
    given = run["arguments"]
    if isinstance(given, dict) and "args" in given:
        named = [f"{line(name)}={value(each, limit)}" for name, each in given["kwargs"].items()]
        yield "Arguments", ", ".join([value(each, limit) for each in given["args"]] + named) or "none"
    else:
        yield "Arguments", value(given)
    for title, fields in (("Attributes", run["attributes"]), ("Streams", run["streams"])):
        if fields:
            yield title, value(fields, limit)
    if run["status"] == "completed":
        yield "Result", value(run["result"], limit)


def _unread(run: RunDetail, limit: int | None) -> str:
    rows = [
        (moment(each["sent_at"]), line(each["name"]), value(each["value"], limit)) for each in run["unread"]
    ]
    more = ", all of which --all shows" if len(rows) < run["unread_count"] else ""
    return f"Unread messages ({run['unread_count']:,}{more})\n{_indented(table(rows))}"


def _timeline(run: RunDetail) -> str:
    spans = run["timeline"]
    now = run["ended_at"] or time.time()
    first = spans[0]["started_at"]
    scale = _BAR / max(now - first, 1e-6)
    rows = []
    for each in spans:
        start = each["started_at"]
        end = each["ended_at"] or (start if each["status"] == "dropped" else now)
        left = min(int((start - first) * scale), _BAR - 1)
        length = min(max(round((end - start) * scale), 1), _BAR - left)
        bar = " " * left + ("#" if each["kind"] == "step" else "*" if start == end else "-") * length
        timed = span(end - start) if start != end else ""
        offset = f"+{span(start - run['created_at'])}"
        rows.append((offset, f"|{bar:<{_BAR}}|", timed, _title(each), status(each["status"]), _remark(each)))
    lines = table(rows).split("\n")
    return _indented(
        "\n".join(row for top, each in zip(lines, spans, strict=True) for row in (top, *_tries(each)))
    )


def _title(span: Span) -> str:
    match span["kind"]:
        case "step":
            return f"step {line(span['id'])} {line(span['name'])}"
        case "hook":
            return f"hook {line(span['name'], _BRIEF)}"
        case "run":
            return f"run {line(span['name'])}".rstrip()
        case "suspension":
            return "suspension"
    return line(span["name"], 2 * _BRIEF)


def _remark(span: Span) -> str:
    if "request" in span:
        answer = f" -> {value(span['answer'], _BRIEF // 2)}" if "answer" in span else ""
        return value(span["request"], _BRIEF // 2) + answer
    if due := span.get("due"):
        return f"due {moment(due)}"
    return value(span["value"], _BRIEF // 2) if "value" in span else line(span.get("run_id", ""))


def _tries(step: Span) -> Iterator[str]:
    for each in step.get("tries", ()):
        if each["error"]:
            yield f"    try {each['attempt']}: {_brief_error(each['error'])}"
        elif each["trace"] or each["attempt"] > 1:
            yield f"    try {each['attempt']}: {each['status']}"
        yield from (f"      {_candidate(reached)}" for reached in each["trace"])


def _candidate(reached: Json) -> str:
    words = f"{line(reached['candidate'])}: {line(reached['outcome'])}"
    if reached["outcome"] == "skipped":
        return words + (f" until {moment(reached['until'])}" if reached.get("until") else "")
    words += f" after {reached['tries']} {'try' if reached['tries'] == 1 else 'tries'}"
    words += f" in {span(reached['duration'])}"
    if "error" in reached:
        words += f" ({line(reached.get('kind'))}): {line(reached['error'], 2 * _BRIEF)}"
    return words


def _brief_error(failure: Error) -> str:
    return line(f"{failure['kind']}: {failure['message']}", 2 * _BRIEF)


def _indented(text: str) -> str:
    return "\n".join(f"  {row}" for row in text.split("\n"))
