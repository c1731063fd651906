"""The admin API, and the database behind it."""
