"""Reports as single HTML files that work offline."""
