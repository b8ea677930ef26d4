"""What records look like, and the columns that they become. It knows no model and does no I/O."""
