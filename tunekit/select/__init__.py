"""Which variant serves a problem, and the bundles that bring its binary along."""
