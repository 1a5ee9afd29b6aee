"""Filling a store directly, where a test or a benchmark needs no `RunWriter`."""

from rollbook.store.runs import insert_run


def add_run(store, run):
    with store.writing() as connection:
        return insert_run(connection, run)
