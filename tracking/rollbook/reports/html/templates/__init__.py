"""The Jinja templates, style and script of the reports."""
