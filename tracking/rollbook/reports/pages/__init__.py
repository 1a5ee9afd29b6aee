"""The HTML pages. The explorer serves them, and a report is some of them in one file."""
