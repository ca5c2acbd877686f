"""What a consortium keeps on disk: its file, rules as text, models and records. No network."""
