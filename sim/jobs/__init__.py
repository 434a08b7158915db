"""What the commands do: each turns the options that a user typed into runs and files."""
