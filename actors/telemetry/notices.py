"""Words notices for logs and for Ray's dashboard, which lie outside the store and its encryption."""

import logging
import re

from forerun.storage.codec.exception_state import clip
from forerun.storage.model.events import StepRetrying
from forerun.storage.model.notices import Notice
from forerun.workflows.failover.trace import without_url_secrets
from forerun.workflows.vm.output import Origin

logger = logging.getLogger("forerun")

_SUMMARY_CHARACTERS, _DETAIL_CHARACTERS = 500, 8000
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def log(notice: Notice, encrypted: bool) -> None:
    """Writes one labelled record to the logger `forerun`."""
    level = logging.ERROR if notice.is_error else logging.WARNING
    if logger.isEnabledFor(level):
        record = logger.makeRecord(logger.name, level, __file__, 0, in_words(notice, encrypted), (), None)
        vars(record).update(forerun_run=notice.run_id, forerun_step=notice.step_id)
        logger.handle(record)


def in_words(notice: Notice, encrypted: bool) -> str:
    """One labelled line. A traceback follows it indented, so that no user's text can pass for such a line."""
    failure, headline = notice.failure, Origin(notice.run_id, notice.step_id).label + notice.text
    if encrypted:
        kind = f": {failure.kind}" if failure else ""
        hint = ". The store is encrypted, so see `forerun show`" if failure or notice.reason else ""
        return as_one_line(headline + kind + hint)
    summary, _, detail = notice.reason.partition("\n")
    if failure:
        summary, detail = f"{failure.kind}: {failure.message}", failure.traceback
    elif detail or len(summary) > _SUMMARY_CHARACTERS:  # The last line of a traceback says the most.
        summary, detail = notice.reason.rpartition("\n")[2], notice.reason
    # Secrets are masked first, since a URL that is cut short may no longer look like one.
    summary = clip(without_url_secrets(summary), _SUMMARY_CHARACTERS)
    lines = clip(without_url_secrets(detail), _DETAIL_CHARACTERS).rstrip().split("\n") if detail else []
    return "\n  ".join(map(as_one_line, [f"{headline}: {summary}" if summary else headline, *lines]))


def as_task_error(notice: Notice, encrypted: bool) -> str:
    """The labelled line comes last, since Ray keeps only the end of a long error."""
    line, _, detail = in_words(notice, encrypted).partition("\n")
    return f"\n{detail}\n{line}" if detail else line


def as_one_line(text: str) -> str:
    """Escapes what a terminal or a reader of lines would act on."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text).replace("\n", "\\n")


def of_retry(run_id: str, event: StepRetrying) -> Notice:
    text = f"try {event.attempt} of {event.name} failed, and the next is in {event.retry_at - event.at:.1f} s"
    return Notice(run_id, text, failure=event.failure, step_id=event.position)
