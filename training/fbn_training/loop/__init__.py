"""What every training run shares: the epoch loop, losses, optimisers and snapshots."""
