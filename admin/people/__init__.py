"""People who sign in through the company's provider."""
