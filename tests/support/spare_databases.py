"""Empty PostgreSQL databases for one test each, made from those that earlier tests have left.

A new database is 300 files, which are slow to make and, by the hundred, slower to delete.
"""

import psycopg

_SCHEMAS = (
    r"SELECT nspname FROM pg_namespace WHERE nspname NOT LIKE 'pg\_%' AND nspname != 'information_schema'"
)
_AS_NEW = "CREATE SCHEMA public AUTHORIZATION pg_database_owner; GRANT USAGE ON SCHEMA public TO PUBLIC"


class SpareDatabases:
    def __init__(self, server):
        self._server = server
        self._admin = psycopg.connect(server.url, autocommit=True)
        self._spare = []
        self._reuses = 0

    def take(self):
        """Its URL is one that nobody has had, so no cache or stray process of an earlier test leads to it."""
        in_use = {name for (name,) in self._admin.execute("SELECT datname FROM pg_stat_activity")}
        if (old := next((name for name in self._spare if name not in in_use), None)) is None:
            return self._server.new_database()
        self._spare.remove(old)
        self._reuses += 1
        try:
            self._admin.execute(f"ALTER DATABASE {old} RENAME TO reused{self._reuses}")
        except psycopg.errors.ObjectInUse:  # Someone has connected since.
            return self._server.new_database()
        url = f"{self._server.url.rpartition('/')[0]}/reused{self._reuses}"
        with psycopg.connect(url) as database:
            for (schema,) in database.execute(_SCHEMAS).fetchall():
                database.execute(f'DROP SCHEMA "{schema}" CASCADE')
            database.execute(_AS_NEW)
        return url

    def give_back(self, url):
        self._spare.append(url.rpartition("/")[2])

    def close(self):
        self._admin.close()
