"""An update as blocks of checked numbers, and back. Every protocol encrypts the same blocks."""
