"""CKKS with coefficient encoding. Ciphertexts are NumPy arrays of SEAL's own residues."""
