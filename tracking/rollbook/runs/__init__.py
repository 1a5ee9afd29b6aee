"""The life of a run: configured, rolled out, written, summarised and handed back."""
