"""What the readers and writers have in common. No module here is a format."""
