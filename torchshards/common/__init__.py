"""Small helpers that know nothing of data: errors, arguments, extras, the machine and ranks."""
