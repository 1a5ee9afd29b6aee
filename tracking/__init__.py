"""The tracker. Its public names are those of the `rollbook` package; everything here is private."""
