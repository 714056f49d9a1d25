"""The networks that embed whole photos: our ResNets, and timm's pretrained ones."""
