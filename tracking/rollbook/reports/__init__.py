"""What people read: terminal text, files and figures."""
