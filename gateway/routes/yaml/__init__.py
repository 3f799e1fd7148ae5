"""The first stage: files to one tree of text that knows its lines."""
