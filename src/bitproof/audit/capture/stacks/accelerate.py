"""accelerate: it moves a new optimizer to its device by having it load its own state dict."""

MODULE = "accelerate.optimizer"
RELOADS = "AcceleratedOptimizer", "__init__"  # a load in here resumes nothing
