"""Sign-in to the console through OpenID Connect, and the sessions that it starts."""
