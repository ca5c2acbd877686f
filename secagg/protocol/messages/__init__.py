"""The bytes of each message. Each module follows one part of protocols/spec.md."""
