"""One module for each format: it recognises its files, and reads them as drafts and episodes."""
