"""A module for each family of commands: arguments and printing only."""
