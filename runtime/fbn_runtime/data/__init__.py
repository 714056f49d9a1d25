"""What users have on disk: photos, class folders, and labelled boxes in each format."""
