"""From regions to detections: whitening, prototypes, the unknown rule and their fitting. It runs no network."""
