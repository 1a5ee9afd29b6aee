"""Matplotlib charts. A mark with a key links to `#key`, its episodes in an HTML report."""
