"""The Playground's sandboxes, over HTTP."""
