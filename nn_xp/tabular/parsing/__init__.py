"""From a table as a user has it to numbers and terms. No target is read."""
