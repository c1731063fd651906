"""What joins the ranks of one engine, for tensor, pipeline, data and expert parallelism."""
