"""Each Domain's ordered journal, and the encoding of its records."""
