"""Who may call, how much, and the record of what they did. No SQL: admin owns that."""
