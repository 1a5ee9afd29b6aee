"""What the formats' readers share. No module here is a format."""
