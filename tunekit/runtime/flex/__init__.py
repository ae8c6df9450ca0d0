"""`flex_attention`: a tracer of users' functions, and an entry point on top of the usual dispatch."""
