"""A function for each page, from a `Visit` to a response."""
