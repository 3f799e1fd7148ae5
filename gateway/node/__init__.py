"""One running process of a site: its store, its parts, its log and its run file."""
