"""What a party keeps on disk: the SQLite store, journals, the privacy ledger, and migrations."""
