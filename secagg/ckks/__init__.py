"""`Cipher` and the bridge to SEAL: CKKS with coefficient encoding, over arrays of residues."""
