"""Models on disk: checkpoints, safetensors and NumPy files, and Hugging Face folders."""
