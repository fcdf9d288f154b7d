"""Makes a store as an earlier release left it."""

from contextlib import closing, contextmanager

import pytest

from forerun.storage.db import migrations
from forerun.storage.log.store import open_store


@contextmanager
def of_format(number, url):
    """A new store with that format's tables. It is migrated when it is next opened."""
    with pytest.MonkeyPatch.context() as release:
        release.setattr(migrations, "MIGRATIONS", migrations.MIGRATIONS[:number])
        release.setattr(migrations, "FORMAT", number)
        with closing(open_store(url)) as store:
            yield store


def restore(tables, url):
    """Stores the rows that `format_1_flows.print_tables` printed, in the format that they were written in."""

    def fill(tx):
        for name, table in tables.items():
            kept = [index for index, column in enumerate(table["columns"]) if column != "number"]
            rows = [tuple(_stored(row[index]) for index in kept) for row in table["rows"]]
            if rows and name != "forerun_meta":
                tx.db.insert(name, tuple(table["columns"][index] for index in kept), rows)

    with of_format(int(dict(tables["forerun_meta"]["rows"])["format"]), url) as store:
        store.transact(fill)


def _stored(cell):
    return bytes.fromhex(cell["hex"]) if isinstance(cell, dict) else cell
