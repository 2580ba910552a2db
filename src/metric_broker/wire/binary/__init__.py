"""The bytes encoding of ops."""
