"""Whole layers, which only compose the stages of the ops. Their folders are like an op's."""
