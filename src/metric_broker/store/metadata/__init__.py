"""Domains and their documents: keys, settings, labels and discriminations."""
