"""`Selection.without_trainer_eval` as text, for the queries that reports put together."""

from rollbook.records.run import EVAL_SPLIT

TRAINED_ON = f"COALESCE(split, '') <> '{EVAL_SPLIT}'"
