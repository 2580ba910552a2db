"""Keys and tokens: issuing them, checking them, and revoking open connections."""
