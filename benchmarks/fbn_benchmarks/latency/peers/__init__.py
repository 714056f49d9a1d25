"""What a competent user would write instead of fbn, at each library's defaults. Nothing here imports fbn."""
