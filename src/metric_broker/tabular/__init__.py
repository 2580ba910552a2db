"""Reads files into series of points, and writes stored points to files."""
