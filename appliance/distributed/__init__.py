"""What joins the ranks of one engine."""
