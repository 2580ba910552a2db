"""Maps the sources of named writes to addresses, with their labels and text states."""
