from rollbook.reports.terminal import repeated_step as repeated_step
