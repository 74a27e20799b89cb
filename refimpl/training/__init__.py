"""From a data set to a trained method: splits, sampling, augmentation, the trainer and evaluation."""
