"""What an operator is shown of a running broker. Looking changes nothing."""
