"""From a checkpoint or a timm backbone to a bundle and an engine."""
