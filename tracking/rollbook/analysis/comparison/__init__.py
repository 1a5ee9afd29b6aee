"""Whether one run is better than another, with the task as the unit of evidence."""
