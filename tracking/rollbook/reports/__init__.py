"""What people read: terminal text, charts, HTML reports and the evidence folder."""
