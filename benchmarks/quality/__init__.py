"""Does the bottleneck pay, against tuned regularizers with the same validation data?"""
