import sqlite3
from contextlib import closing

import polars as pl

from afnlab.data.datamodule import DataModule


class SQLiteData(DataModule):
    """The rows of a query. The base class splits, encodes and serves them."""

    def __init__(self, *, database, query, **options):
        super().__init__(**options)
        self.database, self.query = database, query

    def table(self):
        with closing(sqlite3.connect(f"file:{self.database}?mode=ro", uri=True)) as connection:
            return pl.read_database(self.query, connection)
