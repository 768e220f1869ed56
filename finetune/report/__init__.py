"""What a run found: its verdict, its scores, and their HTML pages."""
