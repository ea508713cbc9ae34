"""Keep masters, gradients and optimizer state in host memory or in files, away from the device that computes."""
