"""The two ends of a link: what every kind must do, and the kind that is this site itself."""
