"""What stock MNN computes at low precision on an Arm core, simulated with no such core at hand."""
