"""Stock MNN as users run it, in a child process."""
