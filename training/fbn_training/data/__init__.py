"""From files to batches on a device: decoding, storage and augmentation."""
