"""What all parts of one running broker share: its budgets of memory and disk, and its trace log."""
